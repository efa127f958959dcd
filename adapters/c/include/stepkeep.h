/* stepkeep's C interface: checkpoints for any runtime. Link with -lstepkeep.
 *
 * A run makes a checkpointer, tracks its state as named items, and calls the hooks:
 *
 *     stepkeep_create(NULL, "{\"dir\": \"runs/a\", \"every_steps\": 500}", &checkpoints);
 *     stepkeep_track(checkpoints, "model", &item);
 *     stepkeep_on_train_begin(checkpoints, &start);
 *     for (step = start.step + 1; step <= last && !stop; ++step) {
 *       update();
 *       stepkeep_on_step_end(checkpoints, step, &stop);
 *     }
 *     stepkeep_on_train_end(checkpoints);
 *     stepkeep_destroy(checkpoints);
 *
 * ERRORS. A function that can fail returns NULL, or an error that the caller must destroy. Null and
 * invalid arguments are errors. No exception leaves the library. A callback returns NULL, or hands
 * over an error, which fails the operation that called it. It must not unwind or longjmp.
 *
 * OWNERSHIP. Arguments are copied where they are needed later, except `user` pointers and tensors'
 * memory. Strings are UTF-8 and end in NUL. A string that a checkpointer returns is its own, and
 * valid until its next call that returns a string. Any result pointer may be NULL if you do not
 * want the result, unless it is a handle.
 *
 * THREADS. One thread at a time may use a checkpointer, and its callbacks must not call it; either
 * mistake is an error. `stepkeep_request_save` alone is exempt. Callbacks run inside your call, on
 * your thread, except for a tensor's `read`, `write` and `has_changed`, and those of a world.
 *
 * GROWTH. Set `struct_size` to the struct's `sizeof`, and zero what you do not use. Fields past
 * `struct_size` count as zero, and are never written. Later releases only add functions, constants,
 * and fields at the ends of structs. */

#ifndef STEPKEEP_H
#define STEPKEEP_H

/* NOLINTBEGIN(modernize-*, performance-enum-size): this is C. */

#include <dlpack/dlpack.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Rises with each release that adds to this header. A library serves any header up to its own. */
#define STEPKEEP_ABI_VERSION 3

uint32_t stepkeep_abi_version(void);
/* The release, such as "0.2.0". */
const char* stepkeep_version(void);

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef struct stepkeep_error stepkeep_error;

enum {
  STEPKEEP_OK = 0,
  STEPKEEP_INVALID_SETTING = 1,     /* An unknown key, a bad value or a contradiction. */
  STEPKEEP_INVALID_USE = 2,         /* A bad argument, or a call at the wrong moment. */
  STEPKEEP_UNSUPPORTED = 3,         /* State that the format cannot hold. */
  STEPKEEP_IO = 4,                  /* The system failed; see stepkeep_error_errno. */
  STEPKEEP_LOCKED = 5,              /* Another writer holds the run folder. */
  STEPKEEP_NOT_FOUND = 6,           /* No such checkpoint. */
  STEPKEEP_ALREADY_EXISTS = 7,      /* Going on would overwrite something. */
  STEPKEEP_BEHIND = 8,              /* Going on would abandon newer checkpoints. */
  STEPKEEP_CONTRACT_MISMATCH = 9,   /* Saved under another contract. */
  STEPKEEP_STATE_MISMATCH = 10,     /* Items, names, shapes or dtypes differ. */
  STEPKEEP_CHECKSUM_MISMATCH = 11,  /* Damage: changed bytes. */
  STEPKEEP_FILE_LIST_MISMATCH = 12, /* Damage: a missing file. */
  STEPKEEP_MALFORMED = 13,          /* Damage: a file breaks its format or a limit. */
  STEPKEEP_NEWER_FORMAT = 14,       /* Written by a later release. */
  STEPKEEP_UNHEALTHY = 15,          /* The state holds NaN or infinity. */
  STEPKEEP_NONE_USABLE = 16,        /* There are checkpoints, but none to resume from. */
  STEPKEEP_CALLBACK_FAILED = 17,    /* Your own code failed. */
  STEPKEEP_RANK_FAILED = 18,    /* Another rank has gone silent or left, or the store has failed. */
  STEPKEEP_RANKS_DISAGREE = 19, /* Their calls, steps, settings, contracts or folders differ. */
  STEPKEEP_WORLD_MISMATCH = 20  /* Saved by another count of ranks or positions. */
};

/* For a callback to return. Never NULL. An unknown code becomes STEPKEEP_CALLBACK_FAILED. */
stepkeep_error* stepkeep_error_create(int32_t code, const char* message);
/* These four accept NULL, which has the code STEPKEEP_OK and an empty message. */
int32_t stepkeep_error_code(const stepkeep_error* error);
/* One line, safe to print, and valid for as long as the error. */
const char* stepkeep_error_message(const stepkeep_error* error);
/* The errno behind STEPKEEP_IO, or 0. */
int32_t stepkeep_error_errno(const stepkeep_error* error);
void stepkeep_error_destroy(stepkeep_error* error);
/* Unless `error` is NULL, prints it to stderr and calls `exit(EXIT_FAILURE)`. Since version 3. */
void stepkeep_exit_on_error(stepkeep_error* error);

/* ---- Tensors --------------------------------------------------------------------------------- */

/* The usual dtypes. Any other is a DLDataType too. */
static const DLDataType STEPKEEP_FLOAT32 = {kDLFloat, 32, 1};
static const DLDataType STEPKEEP_FLOAT64 = {kDLFloat, 64, 1};
static const DLDataType STEPKEEP_BFLOAT16 = {kDLBfloat, 16, 1};
static const DLDataType STEPKEEP_INT32 = {kDLInt, 32, 1};
static const DLDataType STEPKEEP_INT64 = {kDLInt, 64, 1};
static const DLDataType STEPKEEP_UINT8 = {kDLUInt, 8, 1};
static const DLDataType STEPKEEP_UINT32 = {kDLUInt, 32, 1};
static const DLDataType STEPKEEP_UINT64 = {kDLUInt, 64, 1};

/* What a tensor is to training. `on_nan`, `trainable_only` and exports go by it. */
enum {
  STEPKEEP_ROLE_OTHER = 0,
  STEPKEEP_ROLE_PARAMETER = 1,
  STEPKEEP_ROLE_FROZEN_PARAMETER = 2,
  STEPKEEP_ROLE_BUFFER = 3,
  STEPKEEP_ROLE_OPTIMIZER_STATE = 4
};

typedef struct stepkeep_tensor {
  size_t struct_size;
  const char* name;
  /* Any strides, or NULL for row-major. Two views of the same elements are tied, and stored once.
   * The dtype has one lane, except for 4-bit floats, which come in pairs. */
  DLTensor view;
  int32_t role;
  /* For a CUDA tensor without `read` and `write`: the stream on which you have changed it.
   * `stepkeep_can_copy_cuda` must be true. */
  void* stream;

  /* The memory must stay valid until `release(owner)`, which is called exactly once, also after an
   * error. Without `release`, it must stay valid until the checkpointer's call returns, and
   * `mode=overlap` copies it at once. */
  void* owner;
  void (*release)(void* owner);

  /* Both or neither. They reach memory that is not the host's: `bytes` of whole elements, from byte
   * `offset` of the row-major order. They run on any thread; writes to one tensor never overlap in
   * time. */
  stepkeep_error* (*read)(void* owner, size_t offset, void* out, size_t bytes);
  stepkeep_error* (*write)(void* owner, size_t offset, const void* in, size_t bytes);

  /* For `mode=overlap`: whether the values are known to have changed since `capture`, which fails
   * the save. Called before `release`: on your thread, unless another rank is in `stepkeep_wait`
   * for this save. May be NULL. */
  bool (*has_changed)(void* owner);

  /* Both or neither. They make the view a slice of a tensor that several ranks share: the whole's
   * shape, and where the view starts in it, with `view.ndim` numbers each. */
  const int64_t* whole;
  const int64_t* offset;
} stepkeep_tensor;

/* Whether the library was built for CUDA, and has found a driver. */
bool stepkeep_can_copy_cuda(void);

/* A fast digest of the dtype, shape and values, by which to notice a change within one process. The
 * tensor is borrowed as by `stepkeep_state_add`. Since version 3. */
stepkeep_error* stepkeep_tensor_digest(const stepkeep_tensor* tensor, uint64_t* digest);

/* ---- Items ----------------------------------------------------------------------------------- */

/* Collects what a callback describes. Valid during that callback. If one of the next four calls
 * fails, the operation fails too, even if the callback drops the error. */
typedef struct stepkeep_state stepkeep_state;

stepkeep_error* stepkeep_state_add(stepkeep_state* state, const stepkeep_tensor* tensor);
/* For a tensor of one axis that is a run of a larger one's elements, from `offset` on in row-major
 * order, as ZeRO divides them. `whole` has `ndim` numbers. */
stepkeep_error* stepkeep_state_add_flat(stepkeep_state* state, const stepkeep_tensor* tensor,
                                        const int64_t* whole, size_t ndim, int64_t offset);
/* In `capture`: the item's JSON value. NaN is {"$float": "nan"}, and so are "inf" and "-inf". */
stepkeep_error* stepkeep_state_set_value(stepkeep_state* state, const char* json);
/* In `check`: the saved tensor `name` has no use here. */
stepkeep_error* stepkeep_state_ignore(stepkeep_state* state, const char* name);

/* An item as it was saved, verified. It, and all that it returns, is valid during the callback. */
typedef struct stepkeep_saved stepkeep_saved;

/* JSON; "null" if the item has no value, and in `stepkeep_load_weights`. */
const char* stepkeep_saved_value(const stepkeep_saved* saved);
size_t stepkeep_saved_count(const stepkeep_saved* saved);
/* Fills in the name, and the view's dtype, ndim and shape, which for slices is that of their whole.
 * The rest becomes zero. */
stepkeep_error* stepkeep_saved_describe(const stepkeep_saved* saved, size_t index,
                                        stepkeep_tensor* tensor);
/* Copies `bytes` of whole elements, from byte `offset` of the row-major order. */
stepkeep_error* stepkeep_saved_read(const stepkeep_saved* saved, size_t index, size_t offset,
                                    void* out, size_t bytes);

/* The index of the first tensor that this one is tied to, or else `index`. */
size_t stepkeep_saved_tie(const stepkeep_saved* saved, size_t index);

/* Which ranks have the same state for an item, apart from any tensors that are slices. */
enum {
  STEPKEEP_SHARING_REPLICATED = 0,   /* All of them. It is saved once. */
  STEPKEEP_SHARING_PER_RANK = 1,     /* None. Each rank gets its own back. */
  STEPKEEP_SHARING_PER_POSITION = 2, /* Those with one `position`. The first of them saves it. */
  STEPKEEP_SHARING_PARTITIONED = 3 /* Each has some of the tensors, and gets those back by name. */
};

typedef struct stepkeep_resharding {
  size_t struct_size;
  const stepkeep_saved* first; /* What rank 0 has saved. */
  int64_t saved_ranks;
  /* For a generator. Differs by rank, item and saved state, and is the same in every such resume.
   */
  uint64_t seed;
  /* Set it if the item goes on from `first`. If not, it is listed as left behind. */
  bool goes_on;
} stepkeep_resharding;

typedef struct stepkeep_item {
  size_t struct_size;
  /* Passed to the callbacks. It must outlive every later save and restore. */
  void* user;

  /* Required. Describes the live state, and changes nothing. Called when the item is tracked, and
   * afresh for every save. */
  stepkeep_error* (*capture)(void* user, stepkeep_state* state);

  /* The first phase of a restore, which must change nothing live. Adds to `targets` a tensor for
   * each saved one: a live one, or a new one that `apply` will put in place. The library refuses
   * any difference in names, shapes or dtypes. If NULL, the targets are those of `capture`. */
  stepkeep_error* (*check)(void* user, const stepkeep_saved* saved, stepkeep_state* targets);

  /* The second phase, once every item has passed and the targets are filled, and before they are
   * released. Adopts the value and any new tensors. If NULL, a value that differs from the live
   * one fails the restore. */
  stepkeep_error* (*apply)(void* user, const stepkeep_saved* saved);

  /* JSON that must be equal on resume for this item's state to make sense, or NULL. */
  const char* contract;

  int32_t sharing;

  /* Since version 2. In place of `check` and `apply`, for a per-rank item of a checkpoint that
   * another count of ranks has saved. May be NULL. */
  stepkeep_error* (*reshard)(void* user, stepkeep_resharding* resharding);

  /* Since version 2. A JSON object, or NULL: what the program has chosen, and a restore replaces
   * unless the program has changed it since the save, or the setting `keep_live` names it. A
   * schedule's are together under "scheduler". If the state holds them, give `keep_live` too. */
  const char* options;
  /* Give an optimizer and its schedulers one pointer, to keep "lr" and "scheduler" together. */
  const void* optimizer;
  /* Before `check`: a JSON array of the options that this restore must leave as they are. "params"
   * allows for parameters that were added or removed since the save. May be NULL. */
  stepkeep_error* (*keep_live)(void* user, const char* options);

  /* Since version 3. JSON that makes the run the same experiment, or NULL. Unlike `contract`, it is
   * compared only with the run's own checkpoints, in the fields that both sides have. */
  const char* identity;
  /* Since version 3. The item may have nothing to save. A checkpoint then leaves it out, and one
   * that lacks it restores an empty state. */
  bool is_optional;
  /* Since version 3. The loop takes its place in the data from this item. Without such an item,
   * `stepkeep_on_epoch_end` saves again a step that was saved before it. */
  bool holds_data_place;
} stepkeep_item;

/* How an optimizer's saved parameter groups are paired with its live ones. */
enum {
  STEPKEEP_GROUPS_SAME_PARAMETERS = 0, /* In any order. Equal groups pair up in their order. */
  STEPKEEP_GROUPS_SAME_ORDER = 1,      /* The same parameters in the same order, as LBFGS needs. */
  /* For `keep_live=params`. A live group gets the saved one that has most of its parameters, and
   * the first of those if there is a tie. An empty group gets the saved one at its own index. */
  STEPKEEP_GROUPS_MOST_IN_COMMON = 2
};

/* For an optimizer's `check`. `saved` and `live` list the names in each group, as in [["a", "b"],
 * ["c"]]. `matches` gets the index of each live group's saved one, as in [1, null], and is valid
 * until this thread's next call of this function. Only MOST_IN_COMMON gives null: the other rules
 * fail with STEPKEEP_STATE_MISMATCH. Since version 3. */
stepkeep_error* stepkeep_match_groups(const char* saved, const char* live, int32_t rule,
                                      const char** matches);

/* ---- Events ---------------------------------------------------------------------------------- */

enum {
  STEPKEEP_EVENT_STARTED = 0,
  STEPKEEP_EVENT_COMMITTED = 1, /* On stable storage. Has `bytes` and `seconds`. */
  STEPKEEP_EVENT_SKIPPED = 2,
  STEPKEEP_EVENT_FAILED = 3, /* The error is also returned. */
  STEPKEEP_EVENT_PRUNED = 4,
  STEPKEEP_EVENT_FELL_BACK = 5, /* A restore passed over this checkpoint. */
  STEPKEEP_EVENT_SET_ASIDE = 6,
  STEPKEEP_EVENT_RESTORED = 7,
  STEPKEEP_EVENT_EXPORTED = 8,
  STEPKEEP_EVENT_WARNING = 9,
  STEPKEEP_EVENT_UPLOADED = 10,      /* The mirror has it. Has `bytes` and `seconds`. */
  STEPKEEP_EVENT_UPLOAD_FAILED = 11, /* The mirror is behind. No error is returned. */
  STEPKEEP_EVENT_DOWNLOADED = 12,
  STEPKEEP_EVENT_SAVED_LOCALLY = 13,
  STEPKEEP_EVENT_SHED = 14
};

/* Valid during the listener's call. No string is NULL. */
typedef struct stepkeep_event {
  size_t struct_size;
  int32_t kind;
  int64_t step; /* -1 if it is unknown. */
  const char* path;
  const char* message; /* The reason or the cause, where there is one. */
  const char* line;    /* The whole event as a line for a log. */
  uint64_t bytes;
  double seconds;
} stepkeep_event;

typedef stepkeep_error* (*stepkeep_listener)(void* user, const stepkeep_event* event);

/* ---- The checkpointer ------------------------------------------------------------------------ */

typedef struct stepkeep_checkpointer stepkeep_checkpointer;

/* Reads the settings file, then the JSON object, and then the environment variable STEPKEEP_SET,
 * each overriding the one before. The first two may be NULL.
 * Touches nothing else on disk: the first call that writes creates and locks the run folder. */
stepkeep_error* stepkeep_create(const char* settings_file, const char* settings,
                                stepkeep_checkpointer** checkpoints);
/* What `stepkeep_create` would go by: an object with every key. It is valid until this thread's
 * next call of this function. */
stepkeep_error* stepkeep_effective_settings(const char* settings_file, const char* settings,
                                            const char** json);
/* For a trainer's adapter: {"has_trigger": true, "prunes": false, "best_metric": ""}, of settings
 * that need not be complete, after STEPKEEP_SET. It is valid until this thread's next call of this
 * function. Since version 3. */
stepkeep_error* stepkeep_inspect_settings(const char* settings, const char** json);
/* The checked members of a settings file. They are valid until this thread's next call of it. */
stepkeep_error* stepkeep_read_settings(const char* settings_file, const char** json);
/* Finishes a save in flight. Starts none, and calls no callback but `release`. Accepts NULL. */
void stepkeep_destroy(stepkeep_checkpointer* checkpoints);

/* One of several processes that train together, and the store of keys and values that they share.
 * Its callbacks run one at a time, on the library's threads. One that has not returned after
 * `timeout_seconds` is given up with STEPKEEP_RANK_FAILED. It runs on, also past
 * `stepkeep_destroy`, and its arguments stay valid until it returns. So free `user` in `release`,
 * or never. */
typedef struct stepkeep_world {
  size_t struct_size;
  int32_t rank; /* Rank 0 is the main one: it holds the run folder, and publishes. */
  int32_t size;
  int32_t position; /* Which part of a model-parallel model this rank holds. */
  void* user;

  /* Adds the key, or replaces its value. */
  stepkeep_error* (*set)(void* user, const char* key, const char* value);
  /* Does not wait. Leaves `*value` NULL if the key is absent. A value must stay valid until the
   * next callback. */
  stepkeep_error* (*get)(void* user, const char* key, const char** value);
  /* An absent key is no error. */
  stepkeep_error* (*remove)(void* user, const char* key);

  /* Optional: these move the copies in `local_dir` between ranks. Each waits until it is done. They
   * may run at the same time as each other and as the three above. Between two ranks, the sends and
   * the receives come in the same order and with the same sizes. */
  stepkeep_error* (*send)(void* user, int32_t to_rank, const void* bytes, size_t size);
  stepkeep_error* (*receive)(void* user, int32_t from_rank, void* bytes, size_t size);
  /* Optional, since version 3. Comes whenever the ranks have found each other afresh, before any
   * `send` or `receive`, and must not wait for them. `attempt` is a new random word, the same on
   * all ranks, by which to name connections. */
  stepkeep_error* (*begin)(void* user, const char* attempt);

  /* Optional, since version 3. Called once, when no other callback runs or will run: by the end of
   * `stepkeep_destroy`, or else on the thread of a callback that was given up, if that returns. */
  void (*release)(void* user);
} stepkeep_world;

/* Before training begins. From then on, every rank makes the same calls in the same order, apart
 * from `stepkeep_poll`, `_request_save`, `_wait`, `_list` and `_verify`. */
stepkeep_error* stepkeep_join(stepkeep_checkpointer* checkpoints, const stepkeep_world* world);

/* A name is made of letters, digits, '_' and '-'. */
stepkeep_error* stepkeep_track(stepkeep_checkpointer* checkpoints, const char* name,
                               const stepkeep_item* item);
/* Tracks one row-major array in host memory as an item, whose tensor is named "value". A restore
 * fills it in place, so `data` must outlive every later save and restore. `shape` has `ndim`
 * numbers, and may be NULL for a scalar. `role` is one of STEPKEEP_ROLE_*. Since version 2. */
stepkeep_error* stepkeep_track_buffer(stepkeep_checkpointer* checkpoints, const char* name,
                                      void* data, DLDataType dtype, int32_t ndim,
                                      const int64_t* shape, int32_t role);
/* Tracks a flat array from `malloc` that may be NULL at first, move, or change its length. Give the
 * addresses of the pointer and of its count of elements, as in `&moments, &count`. Several arrays
 * may share a count. A restore fills the array in place, and calls `realloc` only if it lacks room.
 * It frees one that was NULL when it was saved. For the item "model", and with any role but
 * STEPKEEP_ROLE_OTHER, a count other than 0 must be the saved one. Since version 3. */
stepkeep_error* stepkeep_track_dynamic_buffer(stepkeep_checkpointer* checkpoints, const char* name,
                                              void* address_of_pointer, size_t* count,
                                              DLDataType dtype, int32_t role);
/* Tracks one integer, float or double, such as a counter or a generator's state. Since version 3.
 */
stepkeep_error* stepkeep_track_number(stepkeep_checkpointer* checkpoints, const char* name,
                                      void* number, DLDataType dtype);
/* Copies a file, or a folder's contents, into assets/<name>/ at every save. This name may also be
 * a relative path. */
stepkeep_error* stepkeep_track_files(stepkeep_checkpointer* checkpoints, const char* name,
                                     const char* path);
/* Calls `writer` in every save, to put files of its own into `folder` before it is published. Of
 * the ranks that share it, the first does. */
stepkeep_error* stepkeep_track_writer(stepkeep_checkpointer* checkpoints, const char* name,
                                      stepkeep_error* (*writer)(void* user, const char* folder),
                                      void* user, int32_t sharing);

/* Each takes any JSON value. The contract must be equal on resume; the other two are returned. */
stepkeep_error* stepkeep_pin_contract(stepkeep_checkpointer* checkpoints, const char* json);
stepkeep_error* stepkeep_set_metadata(stepkeep_checkpointer* checkpoints, const char* json);
stepkeep_error* stepkeep_set_progress(stepkeep_checkpointer* checkpoints, const char* json);

stepkeep_error* stepkeep_add_listener(stepkeep_checkpointer* checkpoints,
                                      stepkeep_listener listener, void* user);
/* Has `check` called about every 50 ms while a call waits for a save or for other ranks, or
 * verifies a checkpoint. If it returns an error, so does that call, and the save goes on by itself.
 */
stepkeep_error* stepkeep_set_interrupt(stepkeep_checkpointer* checkpoints,
                                       stepkeep_error* (*check)(void* user), void* user);
/* Unless `signals` is set, SIGTERM and SIGINT wait for the next hook, which saves the step and then
 * lets them act. One that has a handler is left alone, unless you say here, before training begins,
 * that the handler is a runtime's and not the program's. Since version 3. */
stepkeep_error* stepkeep_set_runtime_handler(stepkeep_checkpointer* checkpoints, int32_t signal);

/* ---- The hooks ------------------------------------------------------------------------------- */

/* A step is the count of completed optimizer updates. Where `stop` becomes true, the step is
 * durable: leave the loop, and call `stepkeep_on_train_end`. A failure in the background is
 * returned by the next call that has a `stop`, or by `stepkeep_save`, `_wait` or `_on_train_end`.
 */

/* Where training stands. Set `struct_size` before the call. */
typedef struct stepkeep_start {
  size_t struct_size;
  int64_t step;         /* The next update is step + 1. */
  int64_t epoch;        /* The count of completed epochs. */
  const char* path;     /* The checkpoint restored, or "" on a fresh start. */
  const char* progress; /* JSON. */
  const char* metadata; /* JSON. */
  /* A JSON array: the items of each rank's own that another count of ranks did not get back. */
  const char* left_behind;
  /* Since version 3. A JSON array: a sentence for each option that the program has changed. */
  const char* changed_options;
} stepkeep_start;

/* Locks the run folder, and resumes as the settings say. */
stepkeep_error* stepkeep_on_train_begin(stepkeep_checkpointer* checkpoints, stepkeep_start* start);
/* With `mode=overlap`, parameters and optimizer state must not change before this. */
stepkeep_error* stepkeep_on_before_optimizer_step(stepkeep_checkpointer* checkpoints);
/* After the optimizer and scheduler calls of `step`. */
stepkeep_error* stepkeep_on_step_end(stepkeep_checkpointer* checkpoints, int64_t step, bool* stop);
/* With `count` metrics of the weights of `step`, before or after that step's end. */
stepkeep_error* stepkeep_on_evaluation(stepkeep_checkpointer* checkpoints, int64_t step,
                                       const char* const* names, const double* values, size_t count,
                                       bool* stop);
stepkeep_error* stepkeep_on_epoch_end(stepkeep_checkpointer* checkpoints, bool* stop);
/* Acts on signals, time and requests between two steps, as in a long evaluation. */
stepkeep_error* stepkeep_poll(stepkeep_checkpointer* checkpoints, bool* stop);
/* Saves the final step unless it is saved, exports, waits, and unlocks the run folder. */
stepkeep_error* stepkeep_on_train_end(stepkeep_checkpointer* checkpoints);
/* In place of `stepkeep_on_train_end`, if the program exits between two updates. Short of
 * `total_steps` it counts as a stop, and it waits only 10 s for the other ranks. It calls no
 * callback. Since version 3. */
stepkeep_error* stepkeep_on_exit(stepkeep_checkpointer* checkpoints);
/* In place of `stepkeep_on_train_end` after a failure: finishes a save in flight, starts none. */
stepkeep_error* stepkeep_on_failure(stepkeep_checkpointer* checkpoints);

/* ---- Callbacks ------------------------------------------------------------------------------- */

/* A plugin of your own, which the hooks above call as `CallbackList` does in C++: a step is saved
 * only once every callback has finished it, and a callback's `*stop = true` is the hook's answer.
 * Any function may be NULL. */
typedef struct stepkeep_callback {
  size_t struct_size;
  void* user; /* Passed to the functions. It must outlive the checkpointer's last call. */
  /* Both or neither: the callback's own state, and the name to track it under. */
  const char* name;
  const stepkeep_item* state;

  stepkeep_error* (*on_train_begin)(void* user);
  stepkeep_error* (*on_before_optimizer_step)(void* user);
  stepkeep_error* (*on_step_end)(void* user, int64_t step, bool* stop);
  stepkeep_error* (*on_evaluation)(void* user, int64_t step, const char* const* names,
                                   const double* values, size_t count, bool* stop);
  stepkeep_error* (*on_epoch_end)(void* user, bool* stop);
  stepkeep_error* (*poll)(void* user, bool* stop);
  stepkeep_error* (*on_train_end)(void* user);
  void (*on_failure)(void* user);
  /* After a resume, a restore or a rollback, when all state is in place. */
  stepkeep_error* (*on_restore)(void* user, const stepkeep_start* start);
  /* When a checkpoint is on stable storage. */
  stepkeep_error* (*on_commit)(void* user, const stepkeep_event* commit);
} stepkeep_callback;

/* Before training begins, or the first restore. */
stepkeep_error* stepkeep_add_callback(stepkeep_checkpointer* checkpoints,
                                      const stepkeep_callback* callback);

/* For a binding whose list of callbacks holds objects of its own language, its checkpointers among
 * them. `stepkeep_dispatch` decides which is called when, as it does for C++'s `CallbackList`. */

enum {
  STEPKEEP_PHASE_BEGIN = 0,    /* on_train_begin */
  STEPKEEP_PHASE_TRAINING = 1, /* Any hook between the begin and the end. */
  STEPKEEP_PHASE_END = 2       /* on_train_end or on_failure */
};

/* Flags that describe a member of the list. */
enum { STEPKEEP_MEMBER_HAS_STATE = 1, STEPKEEP_MEMBER_IS_CHECKPOINTER = 2 };

enum {
  STEPKEEP_ACTION_HOOK = 0,         /* Call the member's hook. */
  STEPKEEP_ACTION_HOLD_SAVES = 1,   /* Call `stepkeep_hold_saves` on the member. */
  STEPKEEP_ACTION_RELEASE_SAVES = 2 /* Call `stepkeep_release_saves` on the member. */
};

/* One call for the binding to make. */
typedef struct stepkeep_call {
  size_t struct_size;
  size_t member; /* An index into `members`. */
  int32_t action;
  bool failed; /* These two are the arguments of `stepkeep_release_saves`. */
  bool stopped;

  /* Set the rest to the member's answer. The last two are those of `on_train_begin`. */
  bool stop;
  bool has_resumed;
  int64_t step;
} stepkeep_call;

/* Dispatches one hook. `members` has the flags of each of `count` members, and `make_call` is given
 * each call in turn. The first error is returned: at once at the begin, and otherwise once all
 * members have been called. At the begin, `start_from` gets the index of the member whose start
 * counts, or -1 for step 0. Since version 3. */
stepkeep_error* stepkeep_dispatch(int32_t phase, const int32_t* members, size_t count,
                                  stepkeep_error* (*make_call)(void* user, stepkeep_call* call),
                                  void* user, bool* stop, int64_t* start_from);

/* Between these two calls the hooks only take note. The second does what they have left undone:
 * `failed` says that a callback has failed, so that the step is not to be saved, and `stopped` that
 * one has answered "stop". */
stepkeep_error* stepkeep_hold_saves(stepkeep_checkpointer* checkpoints);
stepkeep_error* stepkeep_release_saves(stepkeep_checkpointer* checkpoints, bool failed,
                                       bool stopped, bool* stop);

/* ---- Explicit calls -------------------------------------------------------------------------- */

/* `which` is "latest", "best", a step, a tag, or the path of a checkpoint, a run folder or a
 * pointer file. `options` is a JSON object with any of the keys shown, or NULL. */

/* {"tag": "a", "folder": "b", "skip": ["optimizer"], "trainable_only": true, "epoch": 3,
 *  "metrics": {"loss": 0.5}}
 * The state may change once this returns. It is durable once `stepkeep_wait` does. */
stepkeep_error* stepkeep_save(stepkeep_checkpointer* checkpoints, int64_t step, const char* options,
                              const char** path);
/* Asks for a save at the next hook between two updates. Safe from any thread and in a signal
 * handler. */
stepkeep_error* stepkeep_request_save(stepkeep_checkpointer* checkpoints);
stepkeep_error* stepkeep_wait(stepkeep_checkpointer* checkpoints);

/* {"skip": ["rng"], "trainable_only": true, "rename": {"old.": "new."}}
 * After loading anything but the newest checkpoint, saving is refused. */
stepkeep_error* stepkeep_restore(stepkeep_checkpointer* checkpoints, const char* which,
                                 const char* options, stepkeep_start* start);
/* Restores a checkpoint of this run, and sets every newer one aside. */
stepkeep_error* stepkeep_rollback(stepkeep_checkpointer* checkpoints, const char* which,
                                  stepkeep_start* start);
/* {"item": "model", "from_item": "ema", "rename": {"module.": ""}, "exclude": ["head.*"],
 *  "convert": true, "contract": {"adapters": {"default": {"lora_alpha": 16}}}, "strict": false,
 *  "export_plan": {"renamed": {"embed_out.weight": "lm_head.weight"}}}
 * `which` may also be a safetensors file or index. The report is {"missing": [], "unused": []}. */
stepkeep_error* stepkeep_load_weights(stepkeep_checkpointer* checkpoints, const char* which,
                                      const char* options, const char** report);
/* {"module": "model.encoder", "dtype": "bf16" | "f16" | "none"} */
stepkeep_error* stepkeep_export_weights(stepkeep_checkpointer* checkpoints, const char* options,
                                        const char** path);

/* The JSON array that `stepkeep ls --json` prints. */
stepkeep_error* stepkeep_list(stepkeep_checkpointer* checkpoints, const char** json);
/* Checks every byte, and the contract if one is pinned. */
stepkeep_error* stepkeep_verify(stepkeep_checkpointer* checkpoints, const char* which);

/* ---- Reading without a model ----------------------------------------------------------------- */

/* A reader takes no lock, writes nothing, and verifies what it returns. One thread at a time may
 * use a reader, and one a checkpoint. A checkpoint may outlive its reader. */
typedef struct stepkeep_reader stepkeep_reader;
/* An open one in a folder stays readable if it is pruned meanwhile. */
typedef struct stepkeep_checkpoint stepkeep_checkpoint;

/* `path` is a run folder, one checkpoint, a pointer file, or an s3:// address. */
stepkeep_error* stepkeep_reader_create(const char* path, stepkeep_reader** reader);
void stepkeep_reader_destroy(stepkeep_reader* reader);
/* As `stepkeep_set_interrupt`. A checkpoint keeps the check that it was opened with. */
stepkeep_error* stepkeep_reader_set_interrupt(stepkeep_reader* reader,
                                              stepkeep_error* (*check)(void* user), void* user);
/* As `stepkeep_list`. The text is valid until the reader's next list. */
stepkeep_error* stepkeep_reader_list(stepkeep_reader* reader, const char** json);
stepkeep_error* stepkeep_reader_open(stepkeep_reader* reader, const char* which,
                                     stepkeep_checkpoint** checkpoint);
/* {"after": 1000, "timeout_seconds": 600}
 * From now on, `stepkeep_reader_next` gives each new commit, and any of a later step than `after`
 * that is there already. It gives NULL once the run has finished, or a wait has timed out.
 * For a damaged checkpoint it fails once, and the next call goes on after it. */
stepkeep_error* stepkeep_reader_follow(stepkeep_reader* reader, const char* options);
stepkeep_error* stepkeep_reader_next(stepkeep_reader* reader, stepkeep_checkpoint** checkpoint);

/* The checkpoint's element of `stepkeep_reader_list`. Valid until the checkpoint is closed. */
const char* stepkeep_checkpoint_info(const stepkeep_checkpoint* checkpoint);
/* {"names": ["fc.bias"], "rank": 1, "with_value": false}
 * An item with its slices joined. It is valid until the checkpoint's next read, or its close. Leave
 * the value out to read many tensors one by one, as it may have a member for each. */
stepkeep_error* stepkeep_checkpoint_read(stepkeep_checkpoint* checkpoint, const char* item,
                                         const char* options, const stepkeep_saved** saved);
/* Copies whole tensors of the last read: that with `indices[i]` to `places[i]`, in host memory.
 * From a folder, that takes several threads, and asks the system for huge pages in large places. */
stepkeep_error* stepkeep_checkpoint_read_into(stepkeep_checkpoint* checkpoint, size_t count,
                                              const size_t* indices, void* const* places);
void stepkeep_checkpoint_close(stepkeep_checkpoint* checkpoint);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* STEPKEEP_H */
