"""Converts another tool's checkpoints: `stepkeep migrate OLD NEW`, or `python -m stepkeep.migrate`.

`OLD` is a checkpoint, or a folder whose checkpoints are folders. `NEW` must be absent or empty, and
appears whole or not at all. A killed migration leaves `.stepkeep-migrating-*` beside it, which you
can delete. It needs torch and safetensors. Resume with the items `model`, `optimizer`, `scheduler`
and `scaler`.

| Flag | Meaning |
| --- | --- |
| `--step N` | The completed updates in the newest checkpoint, if the files leave that open |
| `--epoch N` | Its completed epochs |
| `--key ROLE=KEY` | Which key of a dictionary holds what, such as `model=generator` |
| `--trainable-only` | The files lack frozen parameters. Resume with `trainable_only=True`. |
| `--allow-incomplete` | Go on, though something that may be training state cannot be carried over |

**Sources**

- A dictionary from `torch.save`. The usual keys are recognised, such as `state_dict`,
  `lr_scheduler`, `global_step` and `rng_state`; otherwise the error lists the keys. The step is the
  optimizer's own count if none is recorded, or if that count is one higher.
- A Lightning `.ckpt`, with its monitored metric. It has no generators.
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

- Pickles are checked by their CRCs and loaded with `weights_only=True`. An object of another class
  is read as plain data, and reported.
- Files are mapped and not read into memory, except those of torch before 1.6, and models that
  transformers must convert.
- The prefixes `module.` and `_orig_mod.` are removed, and tied tensors stay tied.
- An unknown field becomes an item if it holds tensors, or a scheduler's or scaler's state. Others
  go into `progress`, and floats are metrics too.
- A folder name that you chose becomes a tag, unless it only spells the step. A reserved one gets a
  prefix: `best` becomes `old-best`.
- In a folder with a pointer file, checkpoints ahead of it and other damaged ones are left out and
  reported. Without a pointer, any damage is an error.
- The count of ranks is kept if the source has files for each, and is otherwise one.
"""
