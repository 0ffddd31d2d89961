/* pinpool run. The Python package builds these files too, so they need none of the command's
 * others. */
#ifndef PINPOOL_CLI_RUN_H
#define PINPOOL_CLI_RUN_H

/* Becomes the command, or gives the status to exit with. argv[0] is "run". */
int run_command(int argc, char **argv);

/*
 * Makes the folder of links through which the loader finds the interposer, and that the driver.
 * Gives its entry for LD_LIBRARY_PATH, to be freed; or NULL, if no safe place can be written.
 */
char *make_loader_folder(const char *interposer, const char *driver);

#endif
