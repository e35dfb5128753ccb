// Class names, file names and messages are untrusted: they reach the page only through textContent.

// matplotlib's tab10, as in the drawings of `mmfsod predict`.
const COLORS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"];

const getElement = (id) => document.getElementById(id);
const slider = getElement("threshold");
let classes = [];
let threshold = 0;
let current = null; // {name, width, height, detections} of the image on display
let controller = new AbortController();

function createElement(tag, text = "", className = null) {
  const element = document.createElement(tag);
  element.textContent = text;
  if (className !== null) element.style.setProperty("--color", COLORS[classes.indexOf(className) % COLORS.length]);
  return element;
}

function setStatus(text, isError = false) {
  getElement("status").textContent = text;
  getElement("status").classList.toggle("error", isError);
}

async function sendRequest(path, options) {
  // Relative to the origin, because fetch rejects a URL that inherits credentials from the address bar.
  const response = await fetch(new URL(path, location.origin + location.pathname), options);
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.detail ?? `The server answered ${response.status} ${response.statusText}.`);
}

function createBox({ bbox: [x, y, width, height], category, score }) {
  const box = createElement("div", "", category);
  box.className = "box";
  box.title = `${category} ${score.toFixed(2)}`;
  box.append(createElement("span", box.title));
  Object.assign(box.style, {
    left: `${(100 * x) / current.width}%`,
    top: `${(100 * y) / current.height}%`,
    width: `${(100 * width) / current.width}%`,
    height: `${(100 * height) / current.height}%`,
  });
  return box;
}

function renderDetections() {
  const visible = (current?.detections ?? []).filter(({ score }) => score >= threshold);
  const byClass = Map.groupBy(visible, ({ category }) => category);
  const rows = classes.map((name) => {
    const row = createElement("tr", "", name);
    row.append(createElement("td", name), createElement("td", current ? (byClass.get(name)?.length ?? 0) : ""));
    return row;
  });
  getElement("threshold-value").textContent = threshold.toFixed(2);
  getElement("counts").replaceChildren(...rows);
  getElement("boxes").replaceChildren(...visible.toReversed().map(createBox));
  getElement("figure").hidden = !current;
  getElement("hint").hidden = Boolean(current);
  if (current) setStatus(`${current.name}: ${visible.length} ${visible.length === 1 ? "box" : "boxes"}`);
}

async function detectObjects(file) {
  if (!file) return;
  controller.abort();
  const { signal } = (controller = new AbortController());
  current = null;
  renderDetections();
  setStatus(`Detecting in ${file.name}…`);
  try {
    const options = { method: "POST", body: file, signal };
    // All scores are requested once, so that the slider needs no further request.
    const responses = await Promise.all([sendRequest("detect?score_thr=0", options), sendRequest("preview", options)]);
    const [detections, preview] = await Promise.all([responses[0].json(), responses[1].blob()]);
    const [width, height] = responses[1].headers.get("X-Image-Size").split(" ").map(Number);
    signal.throwIfAborted();
    URL.revokeObjectURL(getElement("image").src);
    getElement("image").src = URL.createObjectURL(preview);
    getElement("figure").style.setProperty("--aspect-ratio", width / height);
    current = { name: file.name, width, height, detections };
    renderDetections();
  } catch (error) {
    if (!signal.aborted) setStatus(`${file.name}: ${error.message}`, true);
  }
}

slider.addEventListener("input", () => {
  threshold = slider.valueAsNumber;
  renderDetections();
});
getElement("file").addEventListener("change", (event) => detectObjects(event.target.files[0]));
document.addEventListener("paste", (event) => detectObjects(event.clipboardData.files[0]));
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  detectObjects(event.dataTransfer.files[0]);
});

try {
  ({ classes, score_thr: threshold } = await (await sendRequest("health")).json());
  slider.value = threshold;
  renderDetections();
} catch (error) {
  setStatus(error.message, true);
}
