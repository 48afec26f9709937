// Runs under qemu. For each line "KERNEL", it calls that on the struct at the start of a shared
// file.

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    int file = open(arguments[2], O_RDWR);
    void *memory = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    printf("%ld %d\n", (long)memory, ((int (*)())dlsym(library, "has_pairs"))());
    for (char name[64]; fflush(stdout), scanf("%63s", name) == 1; puts("done"))
        ((void (*)(void *, int))dlsym(library, name))(memory, 1);
}
