// One eye's review form. The draft is saved in sessionStorage, so it survives a reload or a new sign-in.

const MAX_RANGES = 8;

export class ReviewForm {
  #undoStack = [];
  #renderedOutcome;
  /** The images that the restored draft or the saved marks cover. Later ones need an explicit action. */
  #includedIds;
  #handledFrames = new Set();
  #isDraftOutcome = false;

  constructor(section, content, viewer, draftKey) {
    this.section = section;
    this.findElement = (selector) => section.querySelector(selector);
    this.content = content;
    this.viewer = viewer;
    this.draftKey = draftKey;
    this.note = this.findElement(".note");
    // Marks are keyed by image ID and frame number, so later images do not shift them.
    this.frames = viewer.stacks[0].frames.map(String);
    this.savedMarks = this.#filterExistingFrames(content.marked.map(String));
    this.marks = this.savedMarks;
    viewer.isMarked = (position) => this.marks.has(this.frames[position]);
    viewer.getReviewedIds = () => this.coveredIds;
    this.#resetCoverage();
    this.restoredState = this.#restoreDraft();
    section.addEventListener("input", () => this.#handleChange());
    this.findElement(".choices").addEventListener("click", ({ target }) => {
      if (target.matches("input")) this.#chooseOutcome(target.value === this.#renderedOutcome ? undefined : target.value);
    });
    this.#handleChange();
  }

  get outcome() {
    return this.findElement(".choices :checked")?.value;
  }

  get isUnsaved() {
    const { marks, savedMarks } = this;
    const hasSameMarks = marks.size === savedMarks.size && [...marks].every((frame) => savedMarks.has(frame));
    return Boolean(this.outcome || this.note.value || !hasSameMarks);
  }

  /** The images that saving would cover. A diagnosis without marks, chosen on this page, covers all. */
  get coveredIds() {
    return this.marks.size || this.#isDraftOutcome ? this.#includedIds : new Set(this.content.imageIds);
  }

  /** Whether the selected diagnosis was restored from a page that had fewer images. */
  get hasUnseenImages() {
    return this.#isDraftOutcome && this.#includedIds.size < this.content.imageIds.length;
  }

  /** Returns what signing would state: the selection, or else the user's saved review of the same images. */
  getConclusion() {
    const { saved, imageIds } = this.content;
    const isSavedUsable = saved?.imageIds.length === imageIds.length && !this.outcome;
    const outcome = isSavedUsable ? saved.outcome : this.outcome;
    const choice = this.findElement(`.choices input[value="${outcome}"]`);
    return choice && { choice, note: this.note.value || (isSavedUsable ? saved.note : "") };
  }

  selectChoice(key) {
    const choice = this.findElement(`.choices input[data-choice="${key}"]`);
    if (choice) this.#chooseOutcome(choice.value);
  }

  clearChoice() {
    this.#chooseOutcome(undefined);
  }

  confirmResult() {
    const button = this.findElement("[data-action=agree]");
    if (button) this.#chooseOutcome(button.dataset.outcome);
  }

  includeAllImages() {
    this.#includedIds = new Set(this.content.imageIds);
    this.#handleChange();
  }

  toggleRange() {
    this.viewer.rangeStart = this.viewer.rangeStart === null ? this.viewer.stack.frameIndex : null;
    this.viewer.render();
  }

  /** Marks or unmarks the current frame, or the range from `viewer.rangeStart` to it. */
  markFrames(hasFilaments) {
    const { viewer } = this;
    const bounds = [viewer.rangeStart ?? viewer.stack.frameIndex, viewer.stack.frameIndex];
    const marks = new Set(this.marks);
    for (const frame of this.frames.slice(Math.min(...bounds), Math.max(...bounds) + 1)) {
      hasFilaments ? marks.add(frame) : marks.delete(frame);
      this.#handledFrames.add(frame);
    }
    const getImageIds = (frames) => new Set(frames.map((frame) => parseInt(frame)));
    const unhandledIds = getImageIds(this.frames.filter((frame) => !this.#handledFrames.has(frame)));
    const handledIds = getImageIds(this.frames).difference(unhandledIds);
    const includedIds = this.coveredIds.union(handledIds).union(getImageIds([...marks]));
    viewer.rangeStart = null;
    this.#setMarks(marks, includedIds);
    viewer.stepFrames(1);
  }

  clearMarks() {
    this.#setMarks(new Set());
  }

  undoMarking() {
    const previous = this.#undoStack.pop();
    if (!previous) return;
    this.marks = previous.marks;
    this.#includedIds = previous.includedIds;
    this.#handledFrames.clear();
    this.#setOutcome(previous.outcome);
    this.viewer.showFrame(previous.frameIndex);
    this.#handleChange();
  }

  discardChanges() {
    this.marks = this.savedMarks;
    this.note.value = "";
    this.#resetCoverage();
    this.clearChoice();
  }

  deleteDraft() {
    sessionStorage.removeItem(this.draftKey);
  }

  toJSON() {
    return {
      side: this.content.side,
      outcome: this.outcome,
      image_ids: [...this.coveredIds],
      replaces: this.content.replaces,
      displayed_outcome: this.content.result,
      marked_frames: [...this.marks].map((frame) => frame.split(",").map(Number)),
      note: this.note.value,
    };
  }

  #filterExistingFrames(marks) {
    const marked = new Set(marks);
    return new Set(this.frames.filter((frame) => marked.has(frame)));
  }

  #resetCoverage() {
    this.#includedIds = new Set(this.savedMarks.size ? this.content.saved.imageIds : this.content.imageIds);
    this.#handledFrames.clear();
  }

  #chooseOutcome(outcome) {
    this.#isDraftOutcome = false;
    this.#setOutcome(outcome);
    this.#handleChange();
  }

  #setOutcome(outcome) {
    for (const choice of this.section.querySelectorAll(".choices input")) choice.checked = choice.value === outcome;
  }

  #setMarks(marks, includedIds = this.#includedIds) {
    const previous = { marks: this.marks, includedIds: this.#includedIds, outcome: this.outcome };
    this.#includedIds = includedIds;
    if (marks.size === this.marks.size) return this.#handleChange();
    this.#undoStack.push({ ...previous, frameIndex: this.viewer.stack.frameIndex });
    this.marks = marks;
    // Any mark sets the outcome to "positive"; removing the last mark clears that outcome.
    if (marks.size || this.outcome === "positive") this.#setOutcome(marks.size ? "positive" : undefined);
    this.#handleChange();
  }

  /** Returns "current", null without a draft, or "outdated" (outcome not restored) if an image has left. */
  #restoreDraft() {
    const draft = JSON.parse(sessionStorage.getItem(this.draftKey));
    if (!draft) return null;
    this.#includedIds = new Set(draft.image_ids).intersection(new Set(this.content.imageIds));
    const isCurrent = this.#includedIds.size === draft.image_ids.length;
    this.marks = this.#filterExistingFrames(draft.marked_frames.map(String));
    this.note.value = draft.note;
    this.#isDraftOutcome = isCurrent && Boolean(draft.outcome);
    if (isCurrent) this.#setOutcome(draft.outcome);
    return isCurrent ? "current" : "outdated";
  }

  #handleChange() {
    this.isUnsaved ? sessionStorage.setItem(this.draftKey, JSON.stringify(this)) : this.deleteDraft();
    this.#renderedOutcome = this.outcome;
    this.#renderCoverage();
    this.findElement(".caption output").value = this.findElement(".choices :checked")?.dataset.label ?? "";
    if (this.findElement(".marks")) {
      this.findElement(".marks span").textContent = this.#describeMarks();
      this.findElement(".marks button").hidden = !this.marks.size;
    }
    this.viewer.render();
    this.section.dispatchEvent(new Event("review-changed", { bubbles: true }));
  }

  #listCoveredFrames() {
    const { coveredIds } = this;
    return this.frames.filter((frame) => coveredIds.has(parseInt(frame)));
  }

  #renderCoverage() {
    const [count, total, noun] = this.findElement(".marks")
      ? [this.#listCoveredFrames().length, this.frames.length, "frames"]
      : [this.coveredIds.size, this.content.imageIds.length, "images"];
    this.findElement(".coverage").hidden = count === total;
    this.findElement(".coverage span").textContent =
      `You have reviewed ${count} of ${total} ${noun}. Those that arrived later stay unlabelled.`;
  }

  #describeMarks() {
    if (!this.marks.size) {
      return this.outcome === "positive"
        ? "No frame is marked. Mark those that show filaments: a model learns far more from them."
        : "No frame is marked.";
    }
    const ranges = [];
    this.frames.forEach((frame, position) => {
      if (!this.marks.has(frame)) return;
      if (ranges.at(-1)?.last === position) ranges.at(-1).last++;
      else ranges.push({ first: position + 1, last: position + 1 });
    });
    const labels = ranges.map(({ first, last }) => (first === last ? first : `${first}–${last}`));
    const more = ranges.length > MAX_RANGES ? " and others" : "";
    const fraction = `${this.marks.size} of ${this.#listCoveredFrames().length}`;
    return `Filaments in ${fraction}: ${labels.slice(0, MAX_RANGES).join(", ")}${more}. The rest of those count as showing none.`;
  }
}
