/* An optimizer that allocates its state at the first update, so that a resume must allocate it. */

#include <stdio.h>
#include <stdlib.h>
#include <stepkeep.h>

enum { SIZE = 4 };

/* ---- The optimizer's item -------------------------------------------------------------------- */

typedef struct {
  float* momentum; /* NULL until the first update. */
  float* incoming; /* What a restore fills. */
} Optimizer;

static stepkeep_error* add_momentum(stepkeep_state* state, void* data) {
  int64_t shape[] = {SIZE};
  const stepkeep_tensor tensor = {.struct_size = sizeof tensor,
                                  .name = "momentum",
                                  .view = {.data = data,
                                           .device = {kDLCPU, 0},
                                           .ndim = 1,
                                           .dtype = {kDLFloat, 32, 1},
                                           .shape = shape},
                                  .role = STEPKEEP_ROLE_OPTIMIZER_STATE};
  return stepkeep_state_add(state, &tensor);
}

/* A save takes what exists so far. */
static stepkeep_error* capture_optimizer(void* user, stepkeep_state* state) {
  const Optimizer* optimizer = user;
  return optimizer->momentum != NULL ? add_momentum(state, optimizer->momentum) : NULL;
}

/* A restore first asks where the saved tensors should go. Nothing live may change yet. */
static stepkeep_error* check_optimizer(void* user, const stepkeep_saved* saved,
                                       stepkeep_state* targets) {
  Optimizer* optimizer = user;
  free(optimizer->incoming); /* Left by a restore that failed. */
  optimizer->incoming = NULL;
  if (stepkeep_saved_count(saved) == 0) return NULL; /* Saved before the first update. */
  optimizer->incoming = malloc(SIZE * sizeof(float));
  return add_momentum(targets, optimizer->incoming); /* Another name or shape is refused. */
}

/* Every item has passed its check, and the targets are filled. */
static stepkeep_error* apply_optimizer(void* user, const stepkeep_saved* saved) {
  (void)saved;
  Optimizer* optimizer = user;
  free(optimizer->momentum);
  optimizer->momentum = optimizer->incoming;
  optimizer->incoming = NULL;
  return NULL;
}

static stepkeep_error* track_optimizer(stepkeep_checkpointer* checkpoints, Optimizer* optimizer) {
  const stepkeep_item item = {.struct_size = sizeof item,
                              .user = optimizer,
                              .capture = capture_optimizer,
                              .check = check_optimizer,
                              .apply = apply_optimizer};
  return stepkeep_track(checkpoints, "optimizer", &item);
}

/* ---- Training -------------------------------------------------------------------------------- */

static void update(Optimizer* optimizer, float* weights) {
  if (optimizer->momentum == NULL) optimizer->momentum = calloc(SIZE, sizeof(float));
  if (optimizer->momentum == NULL) abort();
  for (int i = 0; i < SIZE; ++i) {
    optimizer->momentum[i] = 0.9F * optimizer->momentum[i] + (weights[i] - 1);
    weights[i] -= 0.001F * optimizer->momentum[i];
  }
}

static void check(stepkeep_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", stepkeep_error_message(error));
  exit(EXIT_FAILURE);
}

int main(void) {
  float weights[SIZE] = {0};
  const int64_t shape[] = {SIZE};
  Optimizer optimizer = {NULL, NULL};

  stepkeep_checkpointer* checkpoints = NULL;
  check(
      stepkeep_create(NULL, "{\"dir\": \"runs/lazy_state\", \"every_steps\": 100}", &checkpoints));
  check(stepkeep_track_buffer(checkpoints, "model", weights, (DLDataType){kDLFloat, 32, 1}, 1,
                              shape, STEPKEEP_ROLE_PARAMETER));
  check(track_optimizer(checkpoints, &optimizer));

  stepkeep_start start = {.struct_size = sizeof start};
  check(stepkeep_on_train_begin(checkpoints, &start));
  bool stop = false;
  for (int64_t step = start.step + 1; step <= 300 && !stop; ++step) {
    update(&optimizer, weights);
    check(stepkeep_on_step_end(checkpoints, step, &stop));
  }
  check(stepkeep_on_train_end(checkpoints));
  stepkeep_destroy(checkpoints);
  free(optimizer.momentum);
  printf("began after step %d, and ended with %f\n", (int)start.step, weights[0]);
  return 0;
}
