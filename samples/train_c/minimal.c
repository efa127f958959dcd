/* The shortest program that resumes. Run it twice: the second run has nothing left to do. */

#include <stdio.h>
#include <stdlib.h>
#include <stepkeep.h>

static void check(stepkeep_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", stepkeep_error_message(error));
  exit(EXIT_FAILURE);
}

int main(void) {
  float weights[4] = {0};
  const int64_t shape[] = {4};
  const DLDataType float32 = {kDLFloat, 32, 1};

  stepkeep_checkpointer* checkpoints = NULL;
  check(stepkeep_create(NULL, "{\"dir\": \"runs/minimal\", \"every_steps\": 100}", &checkpoints));
  check(stepkeep_track_buffer(checkpoints, "model", weights, float32, 1, shape,
                              STEPKEEP_ROLE_PARAMETER));

  stepkeep_start start = {.struct_size = sizeof start};
  check(stepkeep_on_train_begin(checkpoints, &start));
  bool stop = false;
  for (int64_t step = start.step + 1; step <= 300 && !stop; ++step) {
    for (int i = 0; i < 4; ++i) weights[i] += 0.01F * (1 - weights[i]);
    check(stepkeep_on_step_end(checkpoints, step, &stop));
  }
  check(stepkeep_on_train_end(checkpoints));
  stepkeep_destroy(checkpoints);
  printf("began after step %d, and ended with %f\n", (int)start.step, weights[0]);
  return 0;
}
