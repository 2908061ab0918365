// Draws the scene from html_report.py as an orthographic SVG that the user can rotate.
"use strict";

const scene = JSON.parse(document.getElementById("scene").textContent);
const view = document.getElementById("view");
const positionSelect = document.getElementById("position");
const ORIGIN = [0, 0, 0];
const RADIANS_PER_PIXEL = 0.008;
const KEY_STEPS = { ArrowLeft: [-12, 0], ArrowRight: [12, 0], ArrowUp: [0, -12], ArrowDown: [0, 12] };

const vertices = scene.faces.flatMap((face) => face.vertices);
const centre = [0, 1, 2].map((axis) => {
  const values = vertices.map((vertex) => vertex[axis]);
  return (Math.min(...values) + Math.max(...values)) / 2;
});
const radius = Math.max(...vertices.map(subtractCentre).map(([x, y]) => Math.hypot(x, y)));
const halfHeight = Math.max(...vertices.map((vertex) => vertex[2] - centre[2]));
let azimuth = 0.45;
let elevation = 0.5;

function subtractCentre(point) {
  return point.map((value, axis) => value - centre[axis]);
}

// Returns the components to the right, downward and away from the viewer.
function rotateVector([x, y, z]) {
  const forward = y * Math.cos(azimuth) - x * Math.sin(azimuth);
  return [
    x * Math.cos(azimuth) + y * Math.sin(azimuth),
    -z * Math.cos(elevation) - forward * Math.sin(elevation),
    forward * Math.cos(elevation) - z * Math.sin(elevation),
  ];
}

// The scale fits the room at any azimuth, so that it stays constant while the room turns.
function projectPoint(point) {
  const extent = radius * Math.abs(Math.sin(elevation)) + halfHeight * Math.cos(elevation);
  const scale = Math.min(420 / radius, 220 / extent);
  return rotateVector(subtractCentre(point)).slice(0, 2).map((value) => value * scale);
}

function addElement(tag, attributes) {
  const element = document.createElementNS(view.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return view.appendChild(element);
}

function addPath(tag, points, attributes) {
  addElement(tag, { points: points.map(projectPoint).join(" "), fill: "none", ...attributes });
}

function addMarker(point, attributes) {
  const [cx, cy] = projectPoint(point);
  addElement("circle", { cx, cy, ...attributes });
}

// Moves a label down until it overlaps none of `boxes`, and then adds its own box to them.
function addLabel(point, text, fill, boxes) {
  const [x, y] = projectPoint(point);
  const label = addElement("text", { x, y: y - 9, fill });
  label.textContent = text;
  const overlapsLabel = (box) => {
    const own = label.getBBox();
    return own.x < box.x + box.width && box.x < own.x + own.width
      && own.y < box.y + box.height && box.y < own.y + own.height;
  };
  for (let offset = 19; boxes.some(overlapsLabel); offset += 8) label.setAttribute("y", y + offset);
  boxes.push(label.getBBox());
}

function drawScene() {
  view.replaceChildren();
  const index = positionSelect.selectedIndex;
  const microphone = scene.microphones[index];
  const faces = scene.faces.filter((face) => face.status !== "undetected");
  for (const face of faces) {
    // Only the far walls are filled, so that the near ones hide nothing.
    const isFar = rotateVector(face.normal)[2] < 0;
    addPath("polygon", face.vertices, {
      class: "face",
      fill: face.colour,
      "fill-opacity": isFar ? 0.13 : 0,
      stroke: "#555",
      "stroke-opacity": isFar ? 0.7 : 0.25,
      "stroke-dasharray": face.status === "uncertain" ? "6 4" : "none",
    });
  }
  for (const patch of scene.reflectors) {
    addPath("polygon", patch, { fill: scene.reflectorColour, "fill-opacity": 0.3 });
  }
  addPath("polyline", [ORIGIN, microphone], { stroke: "#222", "stroke-width": 2 });
  const labels = [[ORIGIN, "array", "#222"], [microphone, `position ${index + 1}`, "#222"]];
  for (const face of faces) {
    const point = face.reflectionPoints[index];
    if (!point) continue;
    addPath("polyline", [ORIGIN, point, microphone], {
      class: "reflection",
      stroke: face.colour,
      "stroke-width": 1.6,
      "stroke-dasharray": face.status === "uncertain" ? "6 4" : "none",
    });
    addMarker(point, { r: 4, fill: face.colour });
    labels.push([point, face.name, face.colour]);
  }
  for (const element of scene.elements) addMarker(element, { r: 2, fill: "#222" });
  for (const point of scene.microphones) {
    addMarker(point, { r: 5, fill: "white", stroke: point === microphone ? "#222" : "#bbb" });
  }
  const boxes = [];
  for (const label of labels) addLabel(...label, boxes);
}

function rotateView(dx, dy) {
  azimuth -= dx * RADIANS_PER_PIXEL;
  elevation = Math.min(Math.max(elevation + dy * RADIANS_PER_PIXEL, -Math.PI / 2), Math.PI / 2);
  drawScene();
}

let lastPointer = null;
view.addEventListener("pointerdown", (event) => { lastPointer = event; });
window.addEventListener("pointerup", () => { lastPointer = null; });
window.addEventListener("pointermove", (event) => {
  if (!lastPointer) return;
  rotateView(event.clientX - lastPointer.clientX, event.clientY - lastPointer.clientY);
  lastPointer = event;
});
view.addEventListener("keydown", (event) => {
  if (!(event.key in KEY_STEPS)) return;
  event.preventDefault();
  rotateView(...KEY_STEPS[event.key]);
});
positionSelect.addEventListener("change", drawScene);
drawScene();
