#include <stdio.h>
#include <stepkeep.h>

/* Lists the checkpoints of the run in the working folder. */
int main(void) {
  stepkeep_checkpointer* checkpoints = NULL;
  const char* listing = NULL;
  stepkeep_error* error = stepkeep_create(NULL, "{\"dir\": \"run\"}", &checkpoints);
  if (error == NULL) error = stepkeep_list(checkpoints, &listing);
  puts(error == NULL ? listing : stepkeep_error_message(error));
  stepkeep_destroy(checkpoints);
  return stepkeep_error_code(error);
}
