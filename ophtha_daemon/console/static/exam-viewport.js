// Zoom and pan of one image and its overlay.

import { drawBitmap } from "./exam-images.js";

const MAX_ZOOM = 16;

const clampAbs = (value, limit) => Math.max(-limit, Math.min(limit, value));
const getDistance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY) || 1;

export class Viewport {
  #aspect = 1;
  #layers = {};
  /** `x` and `y` offset the image centre in fractions of the image size, so they survive a resize. */
  view = { zoom: 1, x: 0, y: 0 };

  constructor(element) {
    this.element = element;
    this.layerContainer = element.querySelector(".layers");
    new ResizeObserver(() => this.updateLayout()).observe(element);
    const pointers = new Map();
    element.addEventListener("pointerdown", (event) => {
      element.setPointerCapture(event.pointerId);
      pointers.set(event.pointerId, event);
    });
    for (const type of ["pointerup", "pointercancel"]) element.addEventListener(type, (event) => pointers.delete(event.pointerId));
    element.addEventListener("pointermove", (event) => {
      const previous = pointers.get(event.pointerId);
      if (!previous) return;
      pointers.set(event.pointerId, event);
      const anchor = [...pointers.values()].find((other) => other !== event);
      if (anchor) this.zoomBy(getDistance(event, anchor) / getDistance(previous, anchor), anchor);
      else this.panBy(event.clientX - previous.clientX, event.clientY - previous.clientY);
    });
    element.addEventListener("dblclick", (event) => this.zoomBy(this.view.zoom > 1 ? 0 : 3, event));
  }

  showLayers(image, aspect, heatMap) {
    this.#aspect = aspect;
    this.#layers = { image, "heat-map": heatMap };
    this.updateLayout();
  }

  #computeSize() {
    const { clientWidth, clientHeight } = this.element;
    const width = Math.min(clientWidth, clientHeight * this.#aspect) * this.view.zoom || 1;
    return { width, height: width / this.#aspect };
  }

  /** Zooms about `pointer`, or about the centre without one. A `factor` of 0 fits the image. */
  zoomBy(factor, pointer) {
    const box = this.element.getBoundingClientRect();
    const x = pointer ? pointer.clientX - box.left - box.width / 2 : 0;
    const y = pointer ? pointer.clientY - box.top - box.height / 2 : 0;
    const zoom = Math.max(1, Math.min(MAX_ZOOM, this.view.zoom * factor));
    const scale = zoom / this.view.zoom;
    this.view.zoom = zoom;
    this.panBy(x * (1 - scale), y * (1 - scale));
  }

  panBy(deltaX, deltaY) {
    const { width, height } = this.#computeSize();
    this.view.x += deltaX / width;
    this.view.y += deltaY / height;
    this.updateLayout();
  }

  updateLayout() {
    const { width, height } = this.#computeSize();
    const { view, element } = this;
    // 0 at zoom 1; approaches 0.5, at which any point can be centred.
    const maxOffset = (1 - 1 / view.zoom) / 2;
    view.x = clampAbs(view.x, maxOffset);
    view.y = clampAbs(view.y, maxOffset);
    for (const canvas of this.layerContainer.querySelectorAll("canvas")) {
      drawBitmap(canvas, this.#layers[canvas.className], width);
    }
    element.classList.toggle("zoomed", view.zoom > 1);
    Object.assign(this.layerContainer.style, {
      width: `${width}px`,
      height: `${height}px`,
      left: `${element.clientWidth / 2 + (view.x - 0.5) * width}px`,
      top: `${element.clientHeight / 2 + (view.y - 0.5) * height}px`,
    });
  }
}
