// One eye's viewer: its stacks, the current frame of each, and the overlays.

import { fetchImage, drawBitmap, ImageCache } from "./exam-images.js";
import { drawCloseUps, drawOutlines } from "./exam-outlines.js";
import { Viewport } from "./exam-viewport.js";
import { FrameSlider } from "./exam-slider.js";

const PREFETCH_FRAMES = 6;
const THUMBNAIL_WIDTH = 56;
// B-scan pixels are not square, so B-scans are displayed with at least this aspect ratio.
const B_SCAN_ASPECT = 1.5;
const HEAT_MAP_LEGEND = "The model's evidence, not a segmentation";
const FRAME_NOUNS = { oct: "B-scan", ivcm: "Frame" };

/** Converts a stack from `data-content`. It opens at the middle B-scan, or at the flag with the highest score. */
function createStack({ slides: frames, explained: saliencyIndices = [], leftOut: rejectionReasons = {}, ...data }) {
  const { modality, flagged = [], scores } = data;
  const topFlag = flagged.toSorted((a, b) => scores?.[b] - scores?.[a])[0] ?? 0;
  const frameIndex = modality === "oct" ? frames.length >> 1 : topFlag;
  return { ...data, frames, flagged, saliencyIndices, rejectionReasons, frameIndex, view: { zoom: 1, x: 0, y: 0 } };
}

export class Viewer {
  rangeStart = null;
  isMarked = () => false;
  getReviewedIds = () => null;
  #isHeatMapVisible = false;
  #isRedFree = false;
  #areOutlinesVisible;
  #heatMaps = new Map();
  #isFetchingHeatMap = false;
  #wheelDelta = 0;

  constructor(section, content, { exam, revision }) {
    const { stacks, firstStack: initialStackIndex, measuredStack: measuredStackIndex } = content;
    this.otherMarks = content.otherMarks.map(([author, frames]) => [author, new Set(frames.map(String))]);
    this.unsignedIds = new Set(content.unsignedIds);
    this.findElement = (selector) => section.querySelector(selector);
    this.exam = exam;
    this.revision = revision;
    this.stacks = stacks.map(createStack);
    this.tabs = [...section.querySelectorAll(".tab")];
    this.viewport = new Viewport(this.findElement(".viewport"));
    this.slider = new FrameSlider(this.findElement(".slider"), this);
    this.imageCache = new ImageCache(() => this.render());
    this.thumbnails = this.findElement(".thumbnails");
    // A photograph opens plain, since its close-up is outlined.
    this.#areOutlinesVisible = this.stacks[initialStackIndex].modality === "ivcm";

    this.tabs.forEach((tab, index) => {
      tab.classList.toggle("excluded", 0 in this.stacks[index].rejectionReasons);
      tab.addEventListener("click", () => this.openStack(index));
    });
    this.thumbnails?.addEventListener("click", ({ target }) => "position" in target && this.showFrame(target.position));
    this.viewport.element.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    this.openStack(initialStackIndex);
    this.#renderFlagButtons();
    if (this.findElement(".close-ups")) this.#loadCloseUps(this.stacks[measuredStackIndex]);
    new ResizeObserver(() => this.showFrame(this.stack.frameIndex)).observe(this.viewport.element);
  }

  openStack(index) {
    this.stack = this.stacks[index % this.stacks.length];
    this.viewport.view = this.stack.view;
    this.tabs.forEach((tab, tabIndex) => (tab.ariaPressed = this.stacks[tabIndex] === this.stack));
    this.showFrame(this.stack.frameIndex);
  }

  openNextStack() {
    this.openStack(this.stacks.indexOf(this.stack) + 1);
  }

  showFrame(position) {
    const { stack } = this;
    stack.frameIndex = Math.max(0, Math.min(stack.frames.length - 1, position));
    const indices = [stack.frameIndex];
    const radius = Math.max(PREFETCH_FRAMES, this.#getThumbnailRadius());
    for (let offset = 1; offset <= radius; offset++) indices.push(indices[0] + offset, indices[0] - offset);
    const urls = indices.filter((index) => index in stack.frames).map((index) => this.#getFrameUrl(index));
    this.imageCache.requestImages(urls);
    this.render();
  }

  stepFrames(offset) {
    this.showFrame(this.stack.frameIndex + offset);
  }

  /** Returns the authors of the other reviews that mark the frame at `position`. */
  listMarkAuthors(position) {
    const frame = String(this.stack.frames[position]);
    return this.otherMarks.filter(([, frames]) => frames.has(frame)).map(([author]) => author);
  }

  /** Shows the next flagged frame, or start of a marked or unreviewed range, in `direction`, wrapping around. */
  jumpToFlag(direction) {
    const { frames, flagged, frameIndex } = this.stack;
    const reviewedIds = this.getReviewedIds();
    const rangeTests = [
      this.isMarked,
      (index) => this.listMarkAuthors(index).length,
      (index) => index in frames && reviewedIds && !reviewedIds.has(frames[index][0]),
    ];
    const isStop = (index) => flagged.includes(index) || rangeTests.some((test) => test(index) && !test(index - 1));
    const stops = [...frames.keys()].filter(isStop);
    if (direction < 0) stops.reverse();
    this.showFrame(stops.find((index) => (index - frameIndex) * direction > 0) ?? stops[0] ?? frameIndex);
  }

  toggleHeatMap() {
    this.#isHeatMapVisible = !this.#isHeatMapVisible;
    for (const [url, heatMap] of this.#heatMaps) if (heatMap.isRetryable) this.#heatMaps.delete(url);
    this.render();
  }

  toggleOutlines() {
    this.#areOutlinesVisible = !this.#areOutlinesVisible;
    this.render();
  }

  toggleRedFree() {
    this.#isRedFree = !this.#isRedFree;
    this.render();
  }

  get isEnlarged() {
    return this.findElement(".viewer").classList.contains("enlarged");
  }

  setEnlarged(isEnlarged) {
    this.findElement(".viewer").classList.toggle("enlarged", isEnlarged);
    this.render();
  }

  render() {
    const { stack, viewport } = this;
    const { frameIndex, modality } = stack;
    const image = this.imageCache.getImage(this.#getFrameUrl(frameIndex));
    const heatMap = this.#getHeatMap(image);
    if (image) {
      const aspect = image.bitmap ? image.bitmap.width / image.bitmap.height : 1;
      viewport.showLayers(image.bitmap, modality === "oct" ? Math.max(aspect, B_SCAN_ASPECT) : aspect, heatMap.bitmap);
      const outlines = (this.#areOutlinesVisible && image.bitmap && stack.outlines?.[frameIndex]) || [];
      drawOutlines(this.findElement(".layers .outlines"), outlines, [0, 0, image.bitmap?.width ?? 1, image.bitmap?.height ?? 1]);
    }
    const [imageId] = stack.frames[frameIndex];
    const isFlagged = modality === "ivcm" && stack.flagged.includes(frameIndex);
    viewport.element.ariaBusy = !image;
    viewport.element.classList.toggle("marked", this.isMarked(frameIndex));
    viewport.element.classList.toggle("flagged", isFlagged);
    viewport.element.classList.toggle("red-free", this.#isRedFree && modality === "fundus");

    this.#setText(".legend", heatMap.bitmap ? HEAT_MAP_LEGEND : heatMap.errorMessage);
    this.#setText(".load-error", image?.errorMessage);
    this.#setText(".location", image?.locationText);
    this.#setText(
      ".position",
      modality in FRAME_NOUNS && `${FRAME_NOUNS[modality]} ${frameIndex + 1} of ${stack.frames.length}`,
      stack.percents?.[frameIndex] && `Score ${stack.percents[frameIndex]}`,
      this.rangeStart !== null && `Range from ${this.rangeStart + 1}`,
    );
    this.#setText(
      ".frame-status",
      isFlagged && "Flagged by the model",
      this.isMarked(frameIndex) && "Marked: filaments",
      ...this.listMarkAuthors(frameIndex).map((author) => `Marked by ${author}`),
      this.getReviewedIds()?.has(imageId) === false && "Not in your review",
      this.unsignedIds.has(imageId) && "Arrived after the signature",
      frameIndex in stack.rejectionReasons && `Not used: ${stack.rejectionReasons[frameIndex]}`,
    );
    const pressed = {
      heatMap: this.#isHeatMapVisible,
      outlines: this.#areOutlinesVisible,
      redFree: this.#isRedFree,
      enlarge: this.isEnlarged,
      range: this.rangeStart !== null,
    };
    for (const [action, isPressed] of Object.entries(pressed)) {
      this.findElement(`[data-action=${action}]`)?.setAttribute("aria-pressed", isPressed);
    }
    this.#renderThumbnails();
    this.slider.render();
  }

  #getFrameUrl(position, stack = this.stack) {
    return `/exams/${this.exam}/images/${stack.frames[position].join("/")}`;
  }

  async #loadCloseUps(stack) {
    const { bitmap } = await fetchImage(this.#getFrameUrl(0, stack));
    const container = this.findElement(".close-ups");
    container.hidden = !bitmap;
    if (bitmap) drawCloseUps(container, bitmap, stack.outlines[0]);
  }

  #setText(selector, ...lines) {
    const [element, text] = [this.findElement(selector), lines.filter(Boolean).join("\n")];
    if (element.textContent !== text) element.textContent = text;
  }

  #handleWheel(event) {
    if (this.stack.frames.length > 1 && !event.ctrlKey) {
      // Accumulate touchpad deltas; one mouse wheel notch exceeds the threshold.
      this.#wheelDelta += event.deltaY;
      if (Math.abs(this.#wheelDelta) >= 30) {
        this.stepFrames(Math.sign(this.#wheelDelta));
        this.#wheelDelta = 0;
      }
    } else if (event.deltaY < 0 || this.viewport.view.zoom > 1 || event.ctrlKey) {
      this.viewport.zoomBy(Math.exp(-event.deltaY / 400), event);
    } else {
      return; // At zoom 1, the wheel scrolls the page.
    }
    event.preventDefault();
  }

  #getHeatMap(image) {
    const { frames, frameIndex, saliencyIndices } = this.stack;
    if (!this.#isHeatMapVisible || !image?.bitmap) return {};
    if (!saliencyIndices.includes(frameIndex)) return { errorMessage: "This image has no heat map." };
    const url = `${this.revision}/saliency/${frames[frameIndex].join("/")}`;
    if (!this.#heatMaps.has(url)) this.#fetchHeatMap(url);
    return this.#heatMaps.get(url) ?? { errorMessage: "Making the heat map…" };
  }

  /** One request at a time, so that stepping through frames queues no work on the server. */
  async #fetchHeatMap(url) {
    if (this.#isFetchingHeatMap) return;
    this.#isFetchingHeatMap = true;
    const heatMap = await fetchImage(url);
    if (this.#heatMaps.size > 32) this.#heatMaps.clear();
    this.#heatMaps.set(url, heatMap);
    this.#isFetchingHeatMap = false;
    this.render();
  }

  #getThumbnailRadius() {
    return this.thumbnails ? Math.floor(this.thumbnails.clientWidth / THUMBNAIL_WIDTH / 2) : 0;
  }

  /** Only frames near the current one have elements, so the cost is independent of the frame count. */
  #renderThumbnails() {
    if (!this.thumbnails) return;
    const { frames, rejectionReasons, frameIndex } = this.stack;
    const radius = this.#getThumbnailRadius();
    if (this.thumbnails.children.length !== 2 * radius + 1) {
      this.thumbnails.replaceChildren(...Array.from({ length: 2 * radius + 1 }, () => document.createElement("canvas")));
    }
    [...this.thumbnails.children].forEach((canvas, index) => {
      const position = (canvas.position = frameIndex - radius + index);
      const image = position in frames ? this.imageCache.getImage(this.#getFrameUrl(position)) : undefined;
      drawBitmap(canvas, image?.bitmap, THUMBNAIL_WIDTH);
      canvas.classList.toggle("current", position === frameIndex);
      canvas.classList.toggle("marked", this.isMarked(position));
      canvas.classList.toggle("excluded", position in rejectionReasons);
    });
  }

  #renderFlagButtons() {
    for (const position of this.findElement(".flags") ? this.stack.flagged : []) {
      const button = Object.assign(document.createElement("button"), { type: "button", textContent: position + 1 });
      button.addEventListener("click", () => this.showFrame(position));
      this.findElement(".flags").append(button);
    }
  }
}
