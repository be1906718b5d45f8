//! The scheduler's side.

mod form;
mod jobs;
mod launcher;
mod pack;
mod stats;
mod writers;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ballista_core::error::{BallistaError, Result};
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::{
    BallistaCodec, BallistaLogicalExtensionCodec, BallistaPhysicalExtensionCodec,
};
use ballista_core::utils::GrpcClientConfig;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::metrics::default_metrics_collector;
use ballista_scheduler::scheduler_server::SchedulerServer;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use plancast::Credentials;

pub use self::launcher::Launcher;
pub use self::stats::Stats;
use self::{jobs::Jobs, writers::Writers};

/// Says where the writers are. An executor that maps to none gets its plans compressed, inside
/// the launch message.
#[must_use]
pub struct LauncherBuilder {
    writer_port: Option<u16>,
    writers: HashMap<String, String>,
    credentials: Credentials,
    publish_timeout: Duration,
}

impl Launcher {
    /// Starts with no writers and no credentials.
    pub fn builder() -> LauncherBuilder {
        LauncherBuilder {
            writer_port: None,
            writers: HashMap::new(),
            credentials: Credentials::new(),
            publish_timeout: Duration::from_secs(2),
        }
    }
}

impl LauncherBuilder {
    /// Looks for an executor's writer on this port of the host that the executor advertises.
    pub fn writer_port(mut self, port: u16) -> Self {
        self.writer_port = Some(port);
        self
    }

    /// Names the writer of some executors, whatever [`writer_port`](Self::writer_port) says.
    ///
    /// `executors` is an executor's id, the `host:port` of its Flight service, or its host, and
    /// the first of these that matches counts. `address` is `host:port` or a Unix socket's path.
    pub fn writer(mut self, executors: impl Into<String>, address: impl Into<String>) -> Self {
        self.writers.insert(executors.into(), address.into());
        self
    }

    /// What the scheduler shows to the writers.
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.credentials = credentials;
        self
    }

    /// How long a task waits for a writer before its plan goes inline. The default is 2 seconds.
    pub fn publish_timeout(mut self, timeout: Duration) -> Self {
        self.publish_timeout = timeout;
        self
    }

    /// Makes the launcher for the scheduler that has this `cluster` and `config`. No writer needs
    /// to be up yet.
    ///
    /// # Errors
    ///
    /// If a writer's address is malformed, one on TCP has no credentials, or `config` asks for
    /// pull scheduling.
    pub async fn build(
        self,
        cluster: &BallistaCluster,
        config: &SchedulerConfig,
    ) -> Result<Arc<Launcher>> {
        if !config.is_push_staged_scheduling() {
            return Err(BallistaError::Configuration(
                "plancast cannot carry tasks that executors pull; \
                 set the scheduling policy to push-staged"
                    .into(),
            ));
        }

        let writers = Writers::new(self)
            .await
            .map_err(|error| BallistaError::Configuration(error.to_string()))?;

        // As Ballista chooses the limit for its clients of the executors.
        let message_limit = match &config.override_config_producer {
            Some(produce) => GrpcClientConfig::from(&produce().ballista_config()).max_message_size,
            None => config.grpc_client_max_message_size as usize,
        };

        Ok(Arc::new(Launcher {
            endpoint: config.scheduler_endpoint(),
            message_limit,
            defaults: cluster.job_state().produce_config(),
            jobs: Jobs::watching(cluster.job_state()).await?,
            writers,
            stats: Default::default(),
        }))
    }
}

/// Takes the place of Ballista's own [`create_scheduler`], with `launcher` launching the tasks.
///
/// [`create_scheduler`]: ballista_scheduler::scheduler_process::create_scheduler
pub async fn create_scheduler(
    cluster: BallistaCluster,
    config: Arc<SchedulerConfig>,
    launcher: Arc<Launcher>,
) -> Result<SchedulerServer<LogicalPlanNode, PhysicalPlanNode>> {
    config.validate()?;

    let logical = config.override_logical_codec.clone();
    let physical = config.override_physical_codec.clone();
    let codec = BallistaCodec::new(
        logical.unwrap_or_else(|| Arc::new(BallistaLogicalExtensionCodec::default())),
        physical.unwrap_or_else(|| Arc::new(BallistaPhysicalExtensionCodec::default())),
    );

    let endpoint = config.scheduler_endpoint();
    let metrics = default_metrics_collector()?;
    let mut scheduler = SchedulerServer::new_with_task_launcher(
        endpoint, cluster, codec, config, metrics, launcher,
    );
    scheduler.init().await?;
    Ok(scheduler)
}
