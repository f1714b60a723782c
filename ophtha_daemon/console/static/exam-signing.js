// The signing dialog. It repeats each eye's conclusion, and only its button or the key Y signs.

export class SigningDialog {
  /** `onConfirm` receives the request body. */
  constructor(dialog, eyes, onConfirm) {
    this.dialog = dialog;
    this.rows = eyes.map((eye) => ({ eye, element: dialog.querySelector(`[data-conclusion="${CSS.escape(eye.eyeKey)}"]`) }));
    const confirm = () => {
      dialog.close();
      onConfirm(this.#buildRequestBody());
    };
    // The second click of a double click on "Sign" can land on this button.
    dialog.querySelector("#confirm-signing").addEventListener("click", (event) => event.detail < 2 && confirm());
    dialog.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey || event.key === "Escape" || event.key === "Tab") return;
      event.stopPropagation(); // No shortcut of the page applies.
      const key = !event.repeat && event.key.toUpperCase();
      if (key === "Y") confirm();
      else this.rows.find(({ eye }) => eye.eyeKey === key)?.element.querySelector("input")?.click();
    });
  }

  open() {
    for (const { eye, element } of this.rows) {
      const { choice, note } = eye.review.getConclusion();
      element.querySelector("output").value = choice.dataset.diagnosis;
      element.querySelector(".overruled").hidden = !("differs" in choice.dataset);
      element.querySelector(".signed-note").hidden = !note;
      element.querySelector(".signed-note bdi").textContent = note;
    }
    this.dialog.showModal();
    this.dialog.focus();
  }

  #buildRequestBody() {
    return {
      displayed_revision: Number(this.dialog.dataset.revision),
      displayed_sign_off_count: Number(this.dialog.dataset.signOffCount),
      eyes: this.rows.map(({ eye, element }) => {
        const { choice, note } = eye.review.getConclusion();
        return {
          review: { ...eye.review.toJSON(), outcome: choice.value, note },
          displayed_image_ids: eye.imageIds,
          is_measurement_rejected: element.querySelector("input")?.checked ?? false,
        };
      }),
    };
  }
}
