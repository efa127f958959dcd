#include "cli/cli.hpp"

int main(int argc, char** argv) { return stepkeep::run_cli(argc, argv); }
