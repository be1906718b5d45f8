//! Scenarios on a cluster of real processes. `scripts/test-ballista` runs them.

mod support;

use ballista_core::serde::protobuf::CancelJobParams;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use datafusion::error::Result;
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
use plancast::Store;
use support::{Cluster, Layout, Plans, eventually, in_time, tpch};
use tokio::task::JoinHandle;

/// Twice the cluster's cores, so that every executor has work and stages run in waves.
const PARTITIONS: usize = 16;

/// A query that runs while the test does something else.
struct Running {
    sql: String,
    rows: JoinHandle<Result<Vec<Vec<String>>>>,
}

impl Running {
    async fn start(cluster: &Cluster, sql: String) -> Self {
        let client = cluster.client(PARTITIONS).await;
        let query = sql.clone();
        Self {
            sql,
            rows: tokio::spawn(async move { tpch::rows(&client, &query).await }),
        }
    }

    /// Starts a query and holds it at its first tasks, by stopping the executors. Each has then
    /// been sent a task whose base is in its store, and has not looked at it.
    async fn held(cluster: &Cluster) -> Self {
        for executor in &cluster.executors {
            executor.signal(SIGSTOP);
        }

        let running = Self::start(cluster, tpch::query(1)).await;
        eventually("a launch to each executor", async || {
            cluster.stats().await["launches"] == 4
        })
        .await;
        assert!(cluster.entries(0) > 0 && cluster.entries(1) > 0);
        running
    }

    async fn expect_rows(self) {
        let expected = tpch::expected(&self.sql).await;
        let rows = in_time("the query", self.rows).await.unwrap().unwrap();
        assert!(rows == expected, "wrong rows for {:.2000}", self.sql);
    }

    async fn expect_error(self) -> String {
        in_time("the query", self.rows)
            .await
            .unwrap()
            .unwrap_err()
            .to_string()
    }
}

async fn check(cluster: &Cluster, query: usize) {
    Running::start(cluster, tpch::query(query))
        .await
        .expect_rows()
        .await;
}

/// Runs a small query until none of its plans goes inline.
async fn shares_again(cluster: &Cluster) {
    eventually("a query with no inline plans", async || {
        let before = cluster.stats().await["inline_tasks"];
        check(cluster, 6).await;
        cluster.stats().await["inline_tasks"] == before
    })
    .await;
}

/// A query whose plan does not compress to less than `bytes`.
fn large_query(bytes: usize) -> String {
    let noise = (0..bytes / 32).map(|n| blake3::hash(&n.to_le_bytes()).to_string());
    format!(
        "select count(*) from nation where n_comment <> '{}'",
        noise.collect::<String>()
    )
}

fn limited(plans: Plans, limit: &'static [&'static str]) -> Layout {
    Layout {
        plans,
        executors: [limit; 4],
        ..Layout::default()
    }
}

#[tokio::test]
async fn all_22_queries_equal_single_process_datafusion_and_leave_the_stores_empty() {
    let cluster = Cluster::start(Layout::default()).await;
    for query in 1..=22 {
        check(&cluster, query).await;
        cluster.stores_empty().await;
    }
    let stats = cluster.stats().await;
    assert!(stats["shared_tasks"] > 22 * 8, "{stats:?}");
    assert_eq!(stats["inline_tasks"], 0);
    assert_eq!(stats["refusals"], 0);
}

#[tokio::test]
async fn a_cancelled_job_leaves_the_stores_while_its_launches_are_still_unanswered() {
    let cluster = Cluster::start(Layout::default()).await;
    let running = Running::held(&cluster).await;

    let job_id = cluster
        .scheduler
        .says("Job submitted: [")
        .await
        .replace(']', "");

    let mut scheduler = SchedulerGrpcClient::connect(cluster.url.clone())
        .await
        .unwrap();
    scheduler
        .cancel_job(CancelJobParams { job_id })
        .await
        .unwrap();
    assert!(running.expect_error().await.contains("Cancelled"));
    cluster.stores_empty().await;

    for executor in &cluster.executors {
        executor.signal(SIGCONT);
    }

    eventually("the rejections", async || {
        cluster.stats().await["refusals"] == 4
    })
    .await;
    check(&cluster, 6).await;
    cluster.stores_empty().await;
    assert_eq!(cluster.stats().await["inline_tasks"], 0);
    assert_eq!(cluster.lost_executors(), 0);
}

#[tokio::test]
async fn the_tasks_of_a_killed_executor_find_their_base_on_another() {
    let mut cluster = Cluster::start(Layout::default()).await;
    let running = Running::held(&cluster).await;

    cluster.executors[0].kill();
    for executor in &cluster.executors[1..] {
        executor.signal(SIGCONT);
    }

    running.expect_rows().await;
    cluster.stores_empty().await;
    assert_eq!(cluster.stats().await["inline_tasks"], 0);
    assert_eq!(cluster.lost_executors(), 1);
}

#[tokio::test]
async fn a_task_whose_base_died_with_its_writer_is_launched_again_inline() {
    let mut cluster = Cluster::start(Layout::default()).await;
    let running = Running::held(&cluster).await;

    cluster.writers[0].kill();
    eventually("the dead writer's plans to go", async || {
        cluster.entries(0) == 0
    })
    .await;
    for executor in &cluster.executors {
        executor.signal(SIGCONT);
    }

    running.expect_rows().await;
    cluster.stores_empty().await;
    cluster.scheduler.says("plans go inline").await;
    let stats = cluster.stats().await;
    assert!(
        stats["refusals"] >= 2 && stats["inline_tasks"] >= 2,
        "{stats:?}"
    );

    // The executors have the old store open, and must find the new one.
    Store::remove(cluster.store(0)).unwrap();
    cluster.writers[0] = cluster.start_writer(0).await;
    shares_again(&cluster).await;
    cluster.stores_empty().await;
    assert_eq!(cluster.lost_executors(), 0);
}

#[tokio::test]
async fn a_killed_scheduler_leaves_the_stores_empty() {
    let mut cluster = Cluster::start(Layout::default()).await;
    let _running = Running::held(&cluster).await;
    cluster.scheduler.kill();
    cluster.stores_empty().await;
}

#[tokio::test]
async fn a_stopped_writer_is_passed_over_until_it_continues() {
    let cluster = Cluster::start(Layout {
        publish_timeout: Some("1s"),
        ..Layout::default()
    })
    .await;
    check(&cluster, 6).await;

    cluster.writers[1].signal(SIGSTOP);
    check(&cluster, 12).await;
    cluster.scheduler.says("plans go inline").await;

    cluster.writers[1].signal(SIGCONT);
    shares_again(&cluster).await;
    cluster.stores_empty().await;
    assert_eq!(cluster.lost_executors(), 0);
}

#[tokio::test]
async fn a_plan_that_finds_the_store_full_goes_inline_with_a_warning() {
    let small: &[&str] = &["--size", "1MiB", "--max-overflow", "0"];
    let cluster = Cluster::start(Layout {
        writers: [small; 2],
        ..Layout::default()
    })
    .await;
    Running::start(&cluster, large_query(1 << 20))
        .await
        .expect_rows()
        .await;
    cluster.scheduler.says("plans go inline").await;
    assert!(cluster.stats().await["inline_tasks"] > 0);
    shares_again(&cluster).await;
    cluster.stores_empty().await;
    assert_eq!(cluster.lost_executors(), 0);
}

#[tokio::test]
async fn each_executor_gets_the_leanest_form_that_it_can_read() {
    let other_default: &[&str] = &["--set", "datafusion.execution.batch_size=77"];
    let executors = [
        &[],
        other_default,
        &["--store", "ballista-test-missing"],
        &["--stock"],
    ];
    let cluster = Cluster::start(Layout {
        executors,
        ..Layout::default()
    })
    .await;
    check(&cluster, 3).await;
    cluster
        .scheduler
        .says("executor-1 gets all session options")
        .await;
    cluster.executors[1]
        .says("default session options differ")
        .await;
    cluster.scheduler.says("executor-2 gets inline plans").await;
    cluster.scheduler.says("executor-3 gets plain plans").await;
    assert_eq!(cluster.scheduler.count("executor-0 gets"), 0);
    assert_eq!(cluster.lost_executors(), 0);
    cluster.stores_empty().await;
}

#[tokio::test]
async fn a_query_runs_under_a_grpc_limit_that_stops_stock_and_compressed_plans() {
    const LIMIT: &[&str] = &["--grpc-max-message-size=1024"];
    let stock = Cluster::start(limited(Plans::Stock, LIMIT)).await;
    let _hangs = Running::start(&stock, tpch::query(3)).await;
    assert!(
        stock
            .scheduler
            .says("Failed to launch new task")
            .await
            .contains("too large")
    );
    drop(stock);

    let compressed = Cluster::start(limited(Plans::Compressed, LIMIT)).await;
    let fails = Running::start(&compressed, tpch::query(3)).await;
    let shared = Cluster::start(limited(Plans::Shared, LIMIT)).await;
    check(&shared, 3).await;
    shared.stores_empty().await;
    let stats = shared.stats().await;
    assert!(
        stats["refusals"] > 0,
        "no delta had to go through the store: {stats:?}"
    );
    assert_eq!(stats["inline_tasks"], 0);
    assert_eq!(shared.lost_executors(), 0);

    assert!(fails.expect_error().await.contains("rejected"));
    compressed.scheduler.says("is too large for executor").await;
    assert_eq!(compressed.lost_executors(), 0);
}

#[tokio::test]
async fn a_plan_too_large_to_go_inline_waits_for_its_writer_to_restart() {
    let limit = &["--grpc-max-message-size=65536"];
    let mut cluster = Cluster::start(limited(Plans::Shared, limit)).await;
    cluster.writers.clear();
    let running = Running::start(&cluster, large_query(1 << 20)).await;
    eventually("an inline plan to be refused", async || {
        cluster.stats().await["refusals"] > 0
    })
    .await;

    cluster.writers = vec![cluster.start_writer(0).await, cluster.start_writer(1).await];
    running.expect_rows().await;
    cluster.stores_empty().await;
    assert_eq!(cluster.lost_executors(), 0);
}
