// Preloaded into a test's Triton: a folder that holds a file `.slow` takes seconds to list, as on
// S3 or CVMFS. The file gains a byte when each such listing begins.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

DIR *opendir(const char *path) {
    char marker[PATH_MAX];
    snprintf(marker, sizeof marker, "%s/.slow", path);
    int file = open(marker, O_WRONLY | O_APPEND);
    if (file >= 0) {
        if (write(file, ".", 1) == 1) {
            sleep(SECONDS);
        }
        close(file);
    }
    DIR *(*real)(const char *) = dlsym(RTLD_NEXT, "opendir");
    return real(path);
}
