/* Trains a small network with Adam, in plain C99. Kill it at any moment and run it again: it ends
 * with the weights of a run that was never interrupted.
 *
 *     train_c STEPS '{"dir": "runs/c", "every_steps": 500, "keep_last": 2}'
 */

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <stepkeep.h>

enum { HIDDEN = 32, BATCH = 64 };

/* y = sum of output[i] * tanh(input[i] * x + bias[i]). Adam's moments have the same form. */
enum { INPUT, BIAS, OUTPUT, PARTS };
typedef struct {
  float part[PARTS][HIDDEN];
} Network;

typedef struct {
  Network model, mean, variance;
  uint64_t generator;
} Trainer;

/* ---- Training -------------------------------------------------------------------------------- */

/* From -1 to 1, by a linear congruential generator. */
static float draw(uint64_t* generator) {
  *generator = *generator * 6364136223846793005U + 1442695040888963407U;
  return (float)(*generator >> 40U) * 0x1p-23F - 1;
}

/* Adds the gradient of one batch to `gradient`, and returns its loss. The target is sin(3x). */
static float backward(Trainer* trainer, Network* gradient) {
  const float* input = trainer->model.part[INPUT];
  const float* bias = trainer->model.part[BIAS];
  const float* output = trainer->model.part[OUTPUT];
  float loss = 0;
  for (int example = 0; example < BATCH; ++example) {
    const float x = draw(&trainer->generator);
    float hidden[HIDDEN];
    float miss = -sinf(3 * x);
    for (int i = 0; i < HIDDEN; ++i) {
      hidden[i] = tanhf(input[i] * x + bias[i]);
      miss += output[i] * hidden[i];
    }
    loss += miss * miss / BATCH;
    for (int i = 0; i < HIDDEN; ++i) {
      const float slope = 2 * miss / BATCH * output[i] * (1 - hidden[i] * hidden[i]);
      gradient->part[INPUT][i] += slope * x;
      gradient->part[BIAS][i] += slope;
      gradient->part[OUTPUT][i] += 2 * miss / BATCH * hidden[i];
    }
  }
  return loss;
}

static void adam(Trainer* trainer, const Network* gradient, int64_t step) {
  const float mean_scale = 1 / (1 - powf(0.9F, (float)step));
  const float variance_scale = 1 / (1 - powf(0.999F, (float)step));
  for (int p = 0; p < PARTS; ++p) {
    for (int i = 0; i < HIDDEN; ++i) {
      const float slope = gradient->part[p][i];
      float* mean = &trainer->mean.part[p][i];
      float* variance = &trainer->variance.part[p][i];
      *mean = 0.9F * *mean + 0.1F * slope;
      *variance = 0.999F * *variance + 0.001F * slope * slope;
      trainer->model.part[p][i] -=
          0.003F * *mean * mean_scale / (sqrtf(*variance * variance_scale) + 1e-8F);
    }
  }
}

/* FNV-1a, to compare runs by. */
static uint64_t fingerprint(const Network* network) {
  uint64_t hash = 14695981039346656037U;
  const unsigned char* bytes = (const unsigned char*)network;
  for (size_t i = 0; i < sizeof *network; ++i) hash = (hash ^ bytes[i]) * 1099511628211U;
  return hash;
}

/* ---- Checkpoints ----------------------------------------------------------------------------- */

static void check(stepkeep_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "train_c: %s\n", stepkeep_error_message(error));
  exit(EXIT_FAILURE);
}

static stepkeep_error* add_network(stepkeep_state* state, Network* network, const char* suffix,
                                   int32_t role) {
  static const char* const names[PARTS] = {"input", "bias", "output"};
  stepkeep_error* error = NULL;
  for (int p = 0; p < PARTS && error == NULL; ++p) {
    char name[32];
    snprintf(name, sizeof name, "%s%s", names[p], suffix);
    int64_t size = HIDDEN;
    const stepkeep_tensor tensor = {.struct_size = sizeof tensor,
                                    .name = name,
                                    .view = {.data = network->part[p],
                                             .device = {kDLCPU, 0},
                                             .ndim = 1,
                                             .dtype = {kDLFloat, 32, 1},
                                             .shape = &size},
                                    .role = role};
    error = stepkeep_state_add(state, &tensor);
  }
  return error;
}

/* The arrays are restored in place, so describing them is all that each item has to do. */
static stepkeep_error* capture_model(void* user, stepkeep_state* state) {
  return add_network(state, &((Trainer*)user)->model, "", STEPKEEP_ROLE_PARAMETER);
}

static stepkeep_error* capture_optimizer(void* user, stepkeep_state* state) {
  Trainer* trainer = user;
  const int32_t role = STEPKEEP_ROLE_OPTIMIZER_STATE;
  stepkeep_error* error = add_network(state, &trainer->mean, ".exp_avg", role);
  return error != NULL ? error : add_network(state, &trainer->variance, ".exp_avg_sq", role);
}

static stepkeep_error* capture_generator(void* user, stepkeep_state* state) {
  const stepkeep_tensor tensor = {
      .struct_size = sizeof tensor,
      .name = "state",
      .view = {
          .data = &((Trainer*)user)->generator, .device = {kDLCPU, 0}, .dtype = {kDLUInt, 64, 1}}};
  return stepkeep_state_add(state, &tensor);
}

static void track(stepkeep_checkpointer* checkpoints, const char* name, Trainer* trainer,
                  stepkeep_error* (*capture)(void*, stepkeep_state*)) {
  const stepkeep_item item = {.struct_size = sizeof item, .user = trainer, .capture = capture};
  check(stepkeep_track(checkpoints, name, &item));
}

int main(int argc, char** argv) {
  char* end = NULL;
  const int64_t steps = argc == 3 ? strtoll(argv[1], &end, 10) : 0;
  if (steps <= 0 || *end != '\0') {
    fputs("usage: train_c STEPS SETTINGS-AS-JSON\n", stderr);
    return 2;
  }
  Trainer trainer = {.generator = 1};
  for (int p = 0; p < PARTS; ++p) {
    for (int i = 0; i < HIDDEN; ++i) trainer.model.part[p][i] = draw(&trainer.generator);
  }

  stepkeep_checkpointer* checkpoints = NULL;
  check(stepkeep_create(NULL, argv[2], &checkpoints));
  check(stepkeep_pin_contract(checkpoints, "{\"target\": \"sin(3x)\"}"));
  track(checkpoints, "model", &trainer, capture_model);
  track(checkpoints, "optimizer", &trainer, capture_optimizer);
  track(checkpoints, "rng", &trainer, capture_generator);

  stepkeep_start start = {.struct_size = sizeof start};
  check(stepkeep_on_train_begin(checkpoints, &start));
  printf("starting after step %" PRId64 "\n", start.step);
  int64_t step = start.step;
  for (bool stop = false; !stop && step < steps;) {
    Network gradient = {{{0}}};
    const float loss = backward(&trainer, &gradient);
    check(stepkeep_on_before_optimizer_step(checkpoints));
    adam(&trainer, &gradient, ++step);
    if (step == 1 || step % 1000 == 0) printf("step %" PRId64 " loss %f\n", step, loss);
    check(stepkeep_on_step_end(checkpoints, step, &stop));
  }
  check(stepkeep_on_train_end(checkpoints));
  stepkeep_destroy(checkpoints);

  printf("step %" PRId64 " weights %016" PRIx64 "\n", step, fingerprint(&trainer.model));
  return 0;
}
