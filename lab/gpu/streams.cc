// CUDA's streams, events and graphs, and the faults that a job can inject into them.
#include "device.h"
#include <memory>
#include <unistd.h>

cudaError_t fail(cudaError_t error);
void useContext();

namespace {

// One recording of an event: the time at which its stream got there.
struct Recording {
  std::mutex mutex;
  std::condition_variable reached;
  std::atomic<long> atNs{0};

  void stamp() {
    std::lock_guard lock(mutex);
    atNs = nowNs();
    reached.notify_all();
  }
  void wait() {
    std::unique_lock lock(mutex);
    reached.wait(lock, [this] { return atNs != 0; });
  }
};

struct Event {
  std::shared_ptr<Recording> newest;
  Graph *capture = nullptr;
  std::shared_ptr<Recording> recording() { return std::atomic_load(&newest); }
};

// Never freed: the streams' threads outlive the destructors of static objects.
std::mutex &streamsMutex = *new std::mutex;
std::vector<Stream *> &streams = *new std::vector<Stream *>;
std::atomic<cudaError_t> fault{cudaSuccess};
std::atomic<bool> queriesBlock{false};
std::atomic<Graph *> globalCapture{nullptr};
thread_local cudaStreamCaptureMode captureMode = cudaStreamCaptureModeGlobal;

Stream *newStream() {
  std::lock_guard lock(streamsMutex);
  return streams.emplace_back(new Stream);
}

Event &eventOf(cudaEvent_t handle) { return *reinterpret_cast<Event *>(handle); }

// What all queries share. One from a thread in global mode spoils a capture in global mode.
cudaError_t beginQuery() {
  while (queriesBlock)
    usleep(100000);
  useContext();
  Graph *graph = globalCapture;
  if (graph && captureMode == cudaStreamCaptureModeGlobal) {
    graph->spoiled = true;
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  return fail(fault);
}

} // namespace

Stream &streamOf(cudaStream_t handle) {
  static Stream *legacy = newStream();
  return handle <= cudaStreamPerThread ? *legacy : *reinterpret_cast<Stream *>(handle);
}

extern "C" {

// As after an illegal access, every later call fails.
void simFault() { fault = cudaErrorIllegalAddress; }
// As when another thread holds the driver's lock while it waits for the device.
void simBlockQueries() { queriesBlock = true; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
  useContext();
  *stream = reinterpret_cast<cudaStream_t>(newStream());
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) {
  *priority = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (!fault)
    streamOf(stream).synchronize();
  return fail(fault);
}
cudaError_t cudaDeviceSynchronize() {
  std::unique_lock lock(streamsMutex);
  std::vector<Stream *> all = streams;
  lock.unlock();
  for (Stream *stream : all)
    cudaStreamSynchronize(reinterpret_cast<cudaStream_t>(stream));
  return fail(fault);
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (cudaError_t error = beginQuery())
    return error;
  if (Graph *graph = streamOf(stream).capture) {
    graph->spoiled = true;
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  return streamOf(stream).isIdle() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
  streamOf(stream).push([=] { function(argument); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  useContext();
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return fail(fault);
}
cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  useContext();
  delete &eventOf(event);
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  if (fault)
    return fail(fault);
  Event &event = eventOf(handle);
  event.capture = streamOf(stream).capture;
  if (!event.capture) {
    auto recording = std::make_shared<Recording>();
    std::atomic_store(&event.newest, recording);
    if (streamOf(stream).isIdle()) // Waking its thread would be a cost that no real device has.
      recording->stamp();
    else
      streamOf(stream).push([recording] { recording->stamp(); });
  }
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (cudaError_t error = beginQuery())
    return error;
  if (eventOf(event).capture)
    return fail(cudaErrorCapturedEvent);
  auto recording = eventOf(event).recording();
  return !recording || recording->atNs ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (auto recording = eventOf(event).recording())
    recording->wait();
  return fail(fault);
}
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
  if (cudaError_t error = beginQuery())
    return error;
  auto first = eventOf(start).recording(), second = eventOf(end).recording();
  if (!first || !second)
    return fail(cudaErrorInvalidResourceHandle);
  if (!first->atNs || !second->atNs)
    return cudaErrorNotReady;
  *ms = (second->atNs - first->atNs) / 1e6;
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Stream &stream = streamOf(handle);
  if (Graph *graph = eventOf(event).capture) {
    if (!stream.capture.exchange(graph))
      graph->streams.push_back(&stream);
  } else if (auto recording = eventOf(event).recording(); recording && !recording->atNs) {
    stream.push([recording] { recording->wait(); });
  }
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  std::swap(captureMode, *mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  auto *graph = new Graph;
  graph->streams = {&streamOf(stream)};
  streamOf(stream).capture = graph;
  if (mode == cudaStreamCaptureModeGlobal)
    globalCapture = graph;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *result) {
  Graph *graph = streamOf(stream).capture;
  globalCapture = nullptr;
  for (Stream *joined : graph->streams)
    joined->capture = nullptr;
  *result = reinterpret_cast<cudaGraph_t>(graph);
  return fail(graph->spoiled ? cudaErrorStreamCaptureInvalidated : cudaSuccess);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  useContext();
  *status = streamOf(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *dependencies) {
  Graph *capture = streamOf(stream).capture;
  if (id)
    *id = reinterpret_cast<uintptr_t>(capture);
  if (graph)
    *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (dependencies)
    *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) {
  *count = 1;
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *result, cudaGraph_t graph, unsigned long long) {
  *result = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *result, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(result, graph, flags);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  for (Task &task : reinterpret_cast<Graph *>(graph)->tasks)
    streamOf(stream).push(task);
  return cudaSuccess;
}
}
