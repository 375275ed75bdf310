// NCCL: a collective is a meeting in a mapped file under $SIM_DIR, queued on its stream.
// The first bytes of broadcasts, gathers and sends arrive. Nothing is reduced.
#include "device.h"
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <string>
#include <sys/mman.h>
#include <unistd.h>

namespace {

constexpr int MAX_RANKS = 8;
constexpr size_t SLOT_BYTES = 4096, QUEUED_SENDS = 8;

struct Mailbox {
  std::atomic<long> sent, received;
  char slots[QUEUED_SENDS][SLOT_BYTES];
};

struct Shared {
  std::atomic<long> arrived[MAX_RANKS], left[MAX_RANKS];
  char slots[MAX_RANKS][SLOT_BYTES];
  Mailbox mailboxes[MAX_RANKS][MAX_RANKS]; // By sender and receiver.
};

struct UniqueId {
  char text[128];
};

struct Comm {
  std::string id;
  int size, rank, splits = 0;
  std::atomic<bool> aborted{false};
  Shared *shared;

  Comm(std::string id, int size, int rank) : id(id), size(size), rank(rank) {
    int file = open((getenv("SIM_DIR") + ("/" + id)).c_str(), O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, sizeof(Shared)))
      abort();
    void *memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    shared = static_cast<Shared *>(memory);
    close(file);
    meet(nullptr, 0, nullptr);
  }

  // False if the communicator was aborted first.
  bool await(std::function<bool()> condition) {
    for (int tries = 0; !condition(); tries++) {
      if (aborted)
        return false;
      usleep(tries < 300 ? 150 : 2000);
    }
    return true;
  }

  bool barrier(std::atomic<long> *counts) {
    long count = ++counts[rank];
    return await([&] { return std::all_of(counts, counts + size, [&](long n) { return n >= count; }); });
  }

  // Offers this rank's bytes, and calls `read` while every rank's are in place.
  void meet(const void *offer, size_t bytes, Task read) {
    if (offer)
      memcpy(shared->slots[rank], offer, std::min(bytes, SLOT_BYTES));
    if (!barrier(shared->arrived))
      return;
    if (read)
      read();
    barrier(shared->left);
  }
};

// Calls are held until the outermost ncclGroupEnd, so that all sends are posted before any wait.
enum Stage { POST, RECEIVE, FINISH };
struct Held {
  Stage stage;
  cudaStream_t stream;
  Task task;
};
thread_local int groupDepth = 0;
thread_local std::vector<Held> held;

int launchHeld() {
  if (groupDepth)
    return 0;
  for (Stage stage : {POST, RECEIVE, FINISH})
    for (Held &call : held)
      if (call.stage == stage)
        streamOf(call.stream).push(call.task);
  held.clear();
  return 0;
}

int collective(Comm *comm, cudaStream_t stream, const void *offer = nullptr, size_t bytes = 0,
               Task read = nullptr) {
  held.push_back({FINISH, stream, [=] { comm->meet(offer, bytes, read); }});
  return launchHeld();
}

size_t sizeOf(size_t count, int type) {
  static const int sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * sizes[type];
}

void copyStart(void *to, const void *from, size_t bytes) {
  memcpy(to, from, std::min(bytes, SLOT_BYTES));
}

} // namespace

extern "C" {

int ncclGetVersion(int *version) {
  *version = NCCL_VERSION;
  return 0;
}
const char *ncclGetErrorString(int) { return "simulated NCCL error"; }
const char *ncclGetLastError(Comm *) { return ""; }
int ncclGetUniqueId(UniqueId *id) {
  *id = {};
  snprintf(id->text, sizeof id->text, "comm-%d-%ld", getpid(), nowNs());
  return 0;
}
int ncclCommInitRank(Comm **comm, int size, UniqueId id, int rank) {
  *comm = new Comm(id.text, size, rank);
  return 0;
}
int ncclCommInitRankConfig(Comm **comm, int size, UniqueId id, int rank, void *) {
  return ncclCommInitRank(comm, size, id, rank);
}
int ncclCommSplit(Comm *parent, int color, int key, Comm **child, void *) {
  cudaDeviceSynchronize();
  int mine[] = {color, key}, size = 0, rank = 0;
  parent->meet(mine, sizeof mine, [&] {
    for (int other = 0; other < parent->size; other++) {
      int *theirs = reinterpret_cast<int *>(parent->shared->slots[other]);
      if (theirs[0] == color) {
        size++;
        rank += std::pair(theirs[1], other) < std::pair(key, parent->rank);
      }
    }
  });
  std::string id = parent->id + "." + std::to_string(++parent->splits) + "-" + std::to_string(color);
  *child = color < 0 ? nullptr : new Comm(id, size, rank);
  return 0;
}
int ncclCommShrink(Comm *parent, int *excluded, int count, Comm **child, void *, int) {
  int below = std::count_if(excluded, excluded + count, [&](int r) { return r < parent->rank; });
  *child = new Comm(parent->id + ".shrunk", parent->size - count, parent->rank - below);
  return 0;
}
int ncclCommCount(Comm *comm, int *size) {
  *size = comm->size;
  return 0;
}
int ncclCommUserRank(Comm *comm, int *rank) {
  *rank = comm->rank;
  return 0;
}
int ncclCommAbort(Comm *comm) {
  if (comm)
    comm->aborted = true;
  return 0;
}
int ncclCommGetAsyncError(Comm *, int *error) { return *error = 0; }
int ncclGroupStart() {
  groupDepth++;
  return 0;
}
int ncclGroupEnd() {
  groupDepth--;
  return launchHeld();
}

int ncclAllReduce(const void *, void *, size_t, int, int, Comm *comm, cudaStream_t stream) {
  return collective(comm, stream);
}
int ncclReduce(const void *, void *, size_t, int, int, int, Comm *comm, cudaStream_t stream) {
  return collective(comm, stream);
}
int ncclReduceScatter(const void *, void *, size_t, int, int, Comm *comm, cudaStream_t stream) {
  return collective(comm, stream);
}
int ncclAlltoAll(const void *, void *, size_t, int, Comm *comm, cudaStream_t stream) {
  return collective(comm, stream);
}
int ncclBroadcast(const void *in, void *out, size_t count, int type, int root, Comm *comm,
                  cudaStream_t stream) {
  size_t bytes = sizeOf(count, type);
  return collective(comm, stream, comm->rank == root ? in : nullptr, bytes,
                    [=] { copyStart(out, comm->shared->slots[root], bytes); });
}
int ncclBcast(void *data, size_t count, int type, int root, Comm *comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
int ncclAllGather(const void *in, void *out, size_t count, int type, Comm *comm,
                  cudaStream_t stream) {
  size_t bytes = sizeOf(count, type);
  return collective(comm, stream, in, bytes, [=] {
    for (int rank = 0; rank < comm->size; rank++)
      copyStart(static_cast<char *>(out) + rank * bytes, comm->shared->slots[rank], bytes);
  });
}
int ncclSend(const void *data, size_t count, int type, int peer, Comm *comm, cudaStream_t stream) {
  Mailbox *box = &comm->shared->mailboxes[comm->rank][peer];
  held.push_back({POST, stream, [=] {
                    copyStart(box->slots[box->sent % QUEUED_SENDS], data, sizeOf(count, type));
                    box->sent++;
                  }});
  held.push_back({FINISH, stream, [=] { comm->await([=] { return box->received >= box->sent; }); }});
  return launchHeld();
}
int ncclRecv(void *data, size_t count, int type, int peer, Comm *comm, cudaStream_t stream) {
  Mailbox *box = &comm->shared->mailboxes[peer][comm->rank];
  held.push_back({RECEIVE, stream, [=] {
                    if (comm->await([=] { return box->sent > box->received; })) {
                      copyStart(data, box->slots[box->received % QUEUED_SENDS], sizeOf(count, type));
                      box->received++;
                    }
                  }});
  return launchHeld();
}
}
