/* Usage: counter server|client HEAP_MIB [reconnect]
 *
 * Two processes count in lockstep. The client sends each number through /dev/shm and through a
 * loopback TCP connection, which it replaces each time if `reconnect` is given. Both print the
 * number, and exit with 1 if a message, the shared memory or a heap page has an unexpected value.
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? 0 : (perror("failed: " #condition), exit(1), 0))

static uint64_t compute_heap_word(uint64_t index) {
  uint64_t word = (index + 1) * 0x9e3779b97f4a7c15;
  return word ^ word >> 29;
}

int main(int argc, char **argv) {
  int is_server = !strcmp(argv[1], "server");
  int reconnects = argc > 3;
  uint64_t word_count = strtoull(argv[2], NULL, 10) << 17;
  uint64_t *heap = malloc(word_count * sizeof *heap);
  for (uint64_t index = 0; index < word_count; index++) heap[index] = compute_heap_word(index);

  int shm_fd = open("/dev/shm/count", O_RDWR | O_CREAT, 0666);
  REQUIRE(ftruncate(shm_fd, 4096) == 0);
  volatile uint64_t *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, shm_fd, 0);

  struct sockaddr_in address = {AF_INET, htons(7000), {htonl(INADDR_LOOPBACK)}};
  int listener = is_server ? socket(AF_INET, SOCK_STREAM, 0) : -1;
  if (is_server) {
    int enabled = 1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &enabled, sizeof enabled);
    REQUIRE(bind(listener, (void *)&address, sizeof address) == 0 && listen(listener, 8) == 0);
    shared[1] = 1;
  }
  while (!shared[1]) usleep(1000);

  setlinebuf(stdout);
  int connection = -1;
  for (uint64_t count = 1, received;; count++) {
    if (is_server) {
      if (connection < 0) connection = accept(listener, NULL, NULL);
      REQUIRE(read(connection, &received, 8) == 8 && received == count && shared[0] == count);
      REQUIRE(write(connection, &count, 8) == 8);
    } else {
      if (connection < 0) {
        connection = socket(AF_INET, SOCK_STREAM, 0);
        REQUIRE(connect(connection, (void *)&address, sizeof address) == 0);
      }
      REQUIRE(shared[0]++ == count - 1 && write(connection, &count, 8) == 8);
      REQUIRE(read(connection, &received, 8) == 8 && received == count);
    }
    if (reconnects) {
      close(connection);
      connection = -1;
    }
    uint64_t index = compute_heap_word(count) % word_count;
    REQUIRE(heap[index] == compute_heap_word(index));
    printf("%lu\n", count);
    if (!is_server) usleep(20000);
  }
}
