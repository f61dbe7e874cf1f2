"""Each result that has been corrected on purpose since the release, with the reason.

A correction reaches new runs only. A folder that the release began goes on as it began, so no case
is excused from that.

Corrections to the contract with methods, which change no case here:

- A phase's tuples and whole-number keys arrive as they were given, not as lists and strings.
- A plain loop goes on when some clients give NaN, as `Fit` does.
- A value that is logged under one of the run's own names is kept, as in ``logged_loss``.
- `check_method` fails a rising loss and uncounted arguments, and passes an unstackable loss.

Corrections to how a user's own module trains, which change no case here:

- A module with hooks, parametrisations, `torch.no_grad`, a custom backward function or an operator
  that is not recognised runs on the reference trainer. The fast paths got some of these wrong.
- Dropout2d and Dropout3d drop what PyTorch's do, also where the input has fewer axes.
- A BatchNorm layer that ``forward`` puts into evaluation mode stays there.
- The trial pass before training leaves no trace in a module's state.
- With frozen weights, top-k's share counts only the weights that are sent.
- A model that embeds whole numbers gets them unscaled.
- A module that a copy cannot stand for is refused.

Corrections to comparisons:

- Tuning goes past the end of a list. The case here sets ``tune_extend = 0``, which is as released.
- Findings have Holm's correction, and personalised methods are judged on clients' own data.

Corrections to Fed-FBD, which change no case here:

- A new run clips an oversized update, which ruined every colour. ``clip_oversized = false``
  gives the released result.
- A client that holds validation data also sends a score of each colour, a few hundred bytes.
"""

NEW_RUNS = {
    "table-with-id": "With data.id, a row's side of the test split follows its id, so that "
    "sorting the table or adding a row moves no other row.",
    "one-hot": "One-hot labels are a single-label task. As a multi-label task, noise scored 90%.",
}
"""By case. A new run of it must differ from the release's."""

ROUNDING = {"fedbn", "own-model"}
"""Their layers now have kernels. With ``train.all_kernels = false`` they round as released."""

LESS_TRAFFIC = {"own-model": "Frozen weights are no longer sent."}
"""By case. A new run of it has the release's fingerprint and predictions, with fewer bytes."""

INTERFACE = {
    f"default {home}.FedAvg.tasks": "FedAvg now learns any task, which None says."
    for home in ("fedloom", "fedloom.methods.fedavg")
}
"""By entry of `interface.describe`, the reason why it has changed or gone."""
