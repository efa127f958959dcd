"""Converts another tool's checkpoints: `stepkeep migrate OLD NEW`, or `python -m stepkeep.migrate`.

`OLD` is a checkpoint, or a folder whose checkpoints are folders. `NEW` is a folder or an `s3://` address,
and must be absent or empty. It needs torch and safetensors, and ignores `STEPKEEP_SET`. At the end it
lists the items to track, and the `skip` for those that you may not need.

A folder appears whole or not at all. A killed migration leaves `.stepkeep-migrating-*` beside it,
which you can delete. For a bucket, the whole run is converted in `TMPDIR`, and then uploaded with the
newest checkpoint first.

| Flag | Meaning |
| --- | --- |
| `--step N` | The completed updates in the newest checkpoint, if the files leave that open |
| `--epoch N` | Its completed epochs, if the files leave that open |
| `--key ROLE=KEY` | Which key of a dictionary holds what, such as `model=generator` |
| `--trainable-only` | The files lack frozen parameters. Resume with `trainable_only=True`. |
| `--allow-incomplete` | Go on, though something that may be training state cannot be carried over |

**Sources**

- A dictionary from `torch.save`. The usual keys are recognised, such as `state_dict`,
  `lr_scheduler`, `global_step` and `rng_state`; otherwise the error lists the keys. The step is the
  optimizer's own count if none is recorded, or if that count is one higher.
- A Lightning `.ckpt`, with its monitored metric. One from before Lightning 2 is
  upgraded. It has no generators.
- A folder of `torch.distributed.checkpoint`. It needs room for a second copy beside `NEW`.
- DeepSpeed ZeRO 1 to 3, with the loss scale and the client state. Any engine resumes it. It has no
  generators, and model-parallel parts and experts are refused.
- Accelerate's `save_state`. A second model is `model_1`. Sampler files, and those of a stateful
  loader on several ranks, need `--allow-incomplete`.

**The five hand-written routines** of `samples/routines/`. Their checksums are checked, their config
becomes metadata, and the new run has the routine's pointer file.

- `1000/` with `optimizer.pt` and `metadata.pt`. It has no scheduler or generators. It may hold 1000
  or 1001 updates, so it needs `--step` unless the optimizer has counted them, as Adam does.
- `checkpoint-00000100/` with `trainer_state.pt`. The result opens with `from_pretrained`. Only rank
  0's generators were saved.
- `<tag>/mp_rank_00_model_states.pt`. Named generators become the item `rng_tracker`, and further
  parts get positions. An engine's files need `--allow-incomplete`.
- `step-00000100/` with `COMPLETE.json`. Its contract comes along, and `model_bf16.pt` does not.
- `<name>/` with `progress.json`. Its identity becomes the contract. Unless the progress has `step`
  or `global_step`, convert one checkpoint with `--step`.

**Rules**

- Pickles are checked by their CRCs. Nothing that they name is imported or run, so the libraries that
  wrote them need not be installed. Both formats of `torch.save` are read, and `pickle.dump`.
- Subclasses of containers and numbers become plain ones. A module, optimizer or scheduler that was
  saved whole gives its state dict. Any other object is read as plain data, and reported; within
  an optimizer's or a scheduler's state, it needs `--allow-incomplete`.
- Files are mapped and not read into memory, except those of torch before 1.6, plain pickles, and
  models that transformers must convert.
- A recorded `epoch`, or one in a checkpoint's name, may count from 0 or from 1, so it needs
  `--epoch`. Older checkpoints keep their distance from the newest. Lightning's files need no flag,
  nor does a field that says what it counts, such as `epochs_done` or `completed_epochs`.
- An optimizer's state goes by its `param_names` if it has them, and otherwise by position.
- The prefixes `module.` and `_orig_mod.` are removed, and tied tensors stay tied.
- An unknown field becomes an item if it holds tensors, or a scheduler's or scaler's state. A list
  becomes a dict with that one key. Other fields go into `progress`, and floats are metrics too.
- A folder name that you chose becomes a tag, unless it only spells the step. A reserved one gets a
  prefix: `best` becomes `old-best`.
- In a folder with a pointer file, checkpoints ahead of it and other damaged ones are left out and
  reported. Without a pointer, any damage is an error.
- The count of ranks is kept if the source has files for each, and is otherwise one.
"""
