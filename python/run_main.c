/* The package's "pinpool run", which python -m pinpool run and the launcher become. */
#include "cli/run.h"

int main(int argc, char **argv)
{
    return run_command(argc, argv);
}
