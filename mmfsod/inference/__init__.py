"""Inference with a trained model, ONNX export and visualization of detections."""
