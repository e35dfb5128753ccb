"""The names of the files in a run directory."""

REPORT_FILE, FIGURE_DIRECTORY = "report.html", "figures"

RESULTS_FILE = "results.json"

TEST_LABELS_FILE = "test_labels.json"

CONFIG_FILE, SHOTS_FILE, LOG_FILE = "config.json", "shots.json", "log.jsonl"
METRICS_FILE, PREDICTIONS_FILE = "metrics.json", "predictions.json"
COUNTS_FILE = "counts.csv"

CHECKPOINT_FILE = "checkpoint.pt"

MODEL_FILE = "model.safetensors"

# The directory of the model with the best validation score, and the prefix of such scores in the log.
BEST_DIRECTORY, VALIDATION_PREFIX = "best", "val_"
