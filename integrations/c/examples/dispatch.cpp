// A threadless coordinator sends a plan to a host's writer, and collects its workers' outcomes.
// The workers are this program again.
#include <plancast.h>

#include <iostream>
#include <stdexcept>
#include <string>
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

// Returns false once the host has closed.
bool run_next_task(plancast_inbox inbox) {
    Handle task;
    plancast_bytes stage, params;
    plancast_status status = plancast_inbox_next(inbox, PLANCAST_FOREVER, task.out());
    if (status == PLANCAST_REMOVED) return false;
    check(status);

    auto assignment = sized<plancast_assignment>();
    check(plancast_task_assignment(task, &assignment));
    check(plancast_read(task, assignment.stage, &stage));
    check(plancast_read(task, PLANCAST_PART_PARAMS, &params));
    check(plancast_task_succeed(task, bytes(text(stage) + " since " + text(params))));
    return true;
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

int main() {
    auto worker = sized<plancast_worker>();
    check(plancast_worker_attach(0, &worker));
    if (worker.found) {
        while (run_next_task(worker.inbox)) {}
        return 0;
    }

    Handle host;
    const char *const self[] = {"/proc/self/exe", nullptr};
    const char *address;
    check(plancast_local_host_start(self, 3, nullptr, timeout_ms, host.out()));
    check(plancast_local_host_address(host, &address));
    coordinate(address, {0, 1, 2});
    check(plancast_local_host_close(host, timeout_ms));
}
