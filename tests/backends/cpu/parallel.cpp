// Drives `parallel` as a build without OpenMP has it. The argument names a test.
#include "threads/parallel.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cassert>
#include <map>
#include <set>
#include <string>

// Each thread reads what its neighbour wrote before a barrier.
void exchange(int threads, int rounds = 200) {
  std::vector<int> written(threads), read(threads);
  std::vector<std::thread::id> ids(threads);
  for (int round = 1; round <= rounds; ++round) {
    gemm::parallel(threads, [&](const gemm::Team& team) {
      assert(team.size == threads);
      ids[team.thread] = std::this_thread::get_id();
      written[team.thread] = round;
      team.barrier();
      read[team.thread] = written[(team.thread + 1) % threads];
    });
    assert(read == std::vector<int>(threads, round));
  }
  assert(ids[0] == std::this_thread::get_id());
  assert(int(std::set(ids.begin(), ids.end()).size()) == threads);
}

void sizes() {
  for (int threads : {1, 4, 2, 7, 1, 7}) exchange(threads);
}

void sleeping() {
  for (int i = 0; i < 5; ++i) exchange(3, 1), usleep(5000);
}

void callers() {
  std::thread first([] { exchange(3); }), second([] { exchange(2); });
  exchange(3);
  first.join(), second.join();
}

void forking() {
  for (int i = 0; i < 10; ++i) {
    exchange(3, 5);
    usleep(i % 2 * 5000);  // the workers are awake or asleep
    if (!fork()) {
      alarm(60);
      if (i % 3) exchange(1 + i % 3, 5);
      std::exit(0);  // which would join the pool's threads
    }
    int status;
    assert(wait(&status) > 0 && status == 0);
  }
}

int main(int, char** arguments) {
  const std::map<std::string, void (*)()> tests = {
      {"sizes", sizes}, {"sleeping", sleeping}, {"callers", callers}, {"forking", forking}};
  tests.at(arguments[1])();
}
