/* A training loop with the fault that its argument names. */

#include <stdlib.h>
#include <stepkeep.h>
#include <string.h>
#include <time.h>

static stepkeep_error* capture(void* number, stepkeep_state* state) {
  const stepkeep_tensor tensor = {
      .struct_size = sizeof tensor,
      .name = "value",
      .view = {.data = number, .device = {kDLCPU, 0}, .dtype = {kDLFloat, 64, 1}}};
  return stepkeep_state_add(state, &tensor);
}

static void check(stepkeep_error* error) {
  if (error != NULL) exit(3);
}

static double nanoseconds(void) {
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  return (double)now.tv_nsec;
}

int main(int count, char** words) {
  const char* fault = count > 1 ? words[1] : "";
  const char* names[] = {"model", "counter"};
  double state[] = {nanoseconds(), 0}; /* The fresh start is not seeded. */
  stepkeep_checkpointer* checkpoints = NULL;
  check(stepkeep_create(NULL, "{\"dir\": \"real\"}", &checkpoints));
  for (int i = 0; i < (strcmp(fault, "counter") == 0 ? 1 : 2); ++i) {
    const stepkeep_item item = {.struct_size = sizeof item, .user = &state[i], .capture = capture};
    check(stepkeep_track(checkpoints, names[i], &item));
  }
  stepkeep_start start = {.struct_size = sizeof start};
  check(stepkeep_on_train_begin(checkpoints, &start));
  /* It ignores "stop", and errors too. */
  for (int64_t step = start.step + 1;; ++step) {
    state[0] += strcmp(fault, "clock") == 0 ? nanoseconds() : ++state[1];
    stepkeep_error* error = stepkeep_on_step_end(checkpoints, step, NULL);
    if (strcmp(fault, "deaf") != 0) check(error);
    stepkeep_error_destroy(error);
  }
}
