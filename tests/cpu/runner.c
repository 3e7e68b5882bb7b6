/* Runs kernels for a process of another architecture, with which it shares a file as memory.

   usage: runner FILE THREADS. It answers with the address of the file, and then once for each request. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "threads.c"

enum { FIND, RUN };

static void answer(const void *address) {
    if (!address || write(1, &address, sizeof address) != sizeof address) exit(1);
}

int main(int count, char **words) {
    const int file = open(words[1], O_RDWR), threads = atoi(words[2]), access = PROT_READ | PROT_WRITE;
    char *memory = mmap(NULL, lseek(file, 0, SEEK_END), access, MAP_SHARED, file, 0);
    Pool *pool = mmap(NULL, pool_size(threads), access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || pool == MAP_FAILED || pool_start(pool, threads)) return 1;
    answer(memory);
    for (struct { int64_t verb; void *first, *second; int64_t count; } request; fread(&request, 32, 1, stdin);) {
        if (request.verb == RUN) {
            pool_run(pool, request.first, request.count, request.second);
            answer(memory);
        } else {
            void *library = dlopen(request.first, RTLD_NOW), *function = library ? dlsym(library, request.second) : 0;
            if (!function) fprintf(stderr, "%s\n", dlerror());
            answer(function);
        }
    }
    pool_stop(pool);
}
