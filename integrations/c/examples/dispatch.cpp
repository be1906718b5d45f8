// A threadless coordinator sends a plan to a host's writer, and collects its workers' outcomes.
// Threads stand in for the host's processes.
#include <plancast.h>

#include <iostream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int64_t timeout_ms = 60'000;

void check(plancast_status status) {
    if (status != PLANCAST_OK) throw std::runtime_error(plancast_message());
}

// One wrapper suits every kind of handle.
class Handle {
public:
    Handle() = default;
    Handle(const Handle &) = delete;
    Handle &operator=(const Handle &) = delete;
    ~Handle() { plancast_release(handle_); }
    operator plancast_handle() const { return handle_; }
    plancast_handle *out() { return &handle_; }

private:
    plancast_handle handle_ = 0;
};

template <class T> T sized() {
    T value{};
    value.struct_size = sizeof value;
    return value;
}

plancast_bytes bytes(const std::string &text) { return {text.data(), text.size()}; }
std::string text(plancast_bytes bytes) { return {static_cast<const char *>(bytes.data), bytes.size}; }

void serve(plancast_server server) {
    plancast_status status;
    while ((status = plancast_server_step(server, PLANCAST_FOREVER)) != PLANCAST_FINISHED) check(status);
}

void work(plancast_store store, uint32_t id) {
    Handle inbox, task;
    plancast_bytes stage, params;
    check(plancast_inbox_open(store, id, 0, inbox.out()));
    check(plancast_inbox_next(inbox, timeout_ms, task.out()));

    auto assignment = sized<plancast_assignment>();
    check(plancast_task_assignment(task, &assignment));
    check(plancast_read(task, assignment.stage, &stage));
    check(plancast_read(task, PLANCAST_PART_PARAMS, &params));
    check(plancast_task_succeed(task, bytes(text(stage) + " since " + text(params))));
}

void coordinate(const std::string &address, const std::vector<uint32_t> &workers) {
    Handle coordinator, host, plan, round, query;
    auto options = sized<plancast_coordinator_options>();
    options.flags = PLANCAST_COORDINATOR_THREADLESS;
    check(plancast_coordinator_open(&options, coordinator.out()));
    check(plancast_coordinator_host(coordinator, address.c_str(), host.out()));

    const std::string stage = "scan orders", params = "1995-03-15";
    const plancast_bytes scan = bytes(stage);
    check(plancast_plan_build({}, &scan, 1, nullptr, 0, plan.out()));

    plancast_key key{0, 7, 1, 0};
    check(plancast_coordinator_origin(coordinator, &key.origin));
    auto round_options = sized<plancast_round_options>();
    round_options.flags = PLANCAST_ROUND_QUEUE;
    round_options.params = bytes(params);
    check(plancast_round_new(key, &round_options, round.out()));
    check(plancast_round_place(round, 0, host, workers.data(), workers.size()));
    check(plancast_dispatch(coordinator, plan, round, timeout_ms, query.out()));

    // Between two slices, an engine looks at its own interrupts.
    for (bool done = false; !done;) check(plancast_query_wait(query, 20, &done));

    auto outcome = sized<plancast_outcome>();
    for (size_t position = 0; position < workers.size(); position++) {
        check(plancast_query_outcome(query, position, &outcome));
        std::cout << "worker " << outcome.worker << " ran: " << text(outcome.data) << '\n';
    }
}

}  // namespace

int main(int argc, char **argv) {
    const std::string path = argc > 1 ? argv[1] : "/dev/shm/plancast.example";
    const std::string address = path + ".sock";
    const std::vector<uint32_t> workers{0, 1, 2};

    Handle store, server;
    auto options = sized<plancast_store_options>();
    options.flags = PLANCAST_STORE_CREATE;
    check(plancast_store_open(path.c_str(), &options, store.out()));
    check(plancast_server_open(store, address.c_str(), nullptr, server.out()));

    std::vector<std::thread> threads;
    threads.emplace_back([&] { serve(server); });
    for (size_t n = 0; n < workers.size(); n++) threads.emplace_back([&, n] { work(store, workers[n]); });
    coordinate(address, workers);

    check(plancast_drain(server));
    for (auto &thread : threads) thread.join();
    check(plancast_store_remove(path.c_str()));
}
