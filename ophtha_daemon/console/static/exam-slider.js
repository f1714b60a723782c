// The slider below a stack: the current frame and, for confocal frames, scores, flags and marks.

const FLAG_HEIGHT = 8;
const MARK_HEIGHT = 6;

export class FrameSlider {
  constructor(canvas, viewer) {
    this.canvas = canvas;
    this.viewer = viewer;
    const seekToPointer = (event) => {
      if (!canvas.hasPointerCapture(event.pointerId)) return;
      viewer.showFrame(Math.floor((event.offsetX / canvas.clientWidth) * viewer.stack.frames.length));
    };
    canvas.addEventListener("pointerdown", (event) => {
      canvas.setPointerCapture(event.pointerId);
      seekToPointer(event);
    });
    canvas.addEventListener("pointermove", seekToPointer);
  }

  render() {
    const { canvas, viewer } = this;
    const { frames, scores, flagged, rejectionReasons, frameIndex } = viewer.stack;
    const isConfocal = viewer.stack.modality === "ivcm";
    canvas.hidden = frames.length < 2;
    canvas.classList.toggle("scored", Boolean(scores));
    canvas.ariaValueMax = frames.length;
    canvas.ariaValueNow = frameIndex + 1;

    const { clientWidth: width, clientHeight: height } = canvas;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    const style = getComputedStyle(canvas);
    const setFill = (colour, opacity = 1) => {
      context.fillStyle = style.getPropertyValue(colour);
      context.globalAlpha = opacity;
    };
    const frameWidth = width / frames.length;
    const getCentreX = (position) => (position + 0.5) * frameWidth;
    // At least 1 px wide, so that a single frame of a long exam stays visible.
    const drawBar = (position, top, barHeight) =>
      context.fillRect(Math.floor(position * frameWidth), top, Math.ceil(frameWidth), barHeight);
    const baseline = height - MARK_HEIGHT - 1;

    if (viewer.rangeStart !== null) {
      setFill("--accent", 0.3);
      const frameCount = Math.abs(frameIndex - viewer.rangeStart) + 1;
      context.fillRect(Math.min(frameIndex, viewer.rangeStart) * frameWidth, 0, frameCount * frameWidth, height);
    }
    setFill("--uncertain");
    if (isConfocal) for (const position of Object.keys(rejectionReasons)) drawBar(position, baseline - 3, 3);
    setFill("--muted");
    if (!scores) context.fillRect(0, Math.round(baseline / 2), width, 1);
    scores?.forEach((score, position) => {
      const barHeight = Math.max(1, score * (baseline - FLAG_HEIGHT - 1));
      if (score !== null) drawBar(position, baseline - barHeight, barHeight);
    });
    setFill("--text");
    frames.forEach((_, position) => viewer.listMarkAuthors(position).length && drawBar(position, baseline - 2, 2));
    setFill("--warning");
    frames.forEach((_, position) => viewer.isMarked(position) && drawBar(position, baseline + 1, MARK_HEIGHT));
    setFill("--accent");
    context.fillRect(getCentreX(frameIndex) - 1, 0, 2, height);
    setFill("--urgent");
    for (const position of isConfocal ? flagged : []) {
      context.fill(new Path2D(`M${getCentreX(position)} ${FLAG_HEIGHT} l-5 -${FLAG_HEIGHT} h10 z`));
    }
  }
}
