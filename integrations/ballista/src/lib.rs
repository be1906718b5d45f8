//! Carries the task plans of [Apache DataFusion Ballista] through plancast.
//!
//! The scheduler sends each stage's first task plan once to each host, where it lies in a
//! plancast store until the job ends. Every launch message then holds only a delta against it.
//! Without a working writer or store, plans travel in the launch message.
//!
//! The scheduler takes a [`Launcher`]:
//!
//! ```no_run
//! # use ballista_scheduler::{cluster::BallistaCluster, config::SchedulerConfig};
//! # use ballista_scheduler::scheduler_process::start_grpc_service;
//! # use plancast_ballista::{Launcher, create_scheduler};
//! # async fn run(cluster: BallistaCluster, config: std::sync::Arc<SchedulerConfig>)
//! # -> Result<(), Box<dyn std::error::Error>> {
//! let launcher = Launcher::builder().writer_port(7000).build(&cluster, &config).await?;
//! let scheduler = create_scheduler(cluster, config, launcher).await?;
//! start_grpc_service("127.0.0.1:50050".parse()?, scheduler).await?;
//! # Ok(()) }
//! ```
//!
//! Each executor takes a [`Codec`]:
//!
//! ```no_run
//! # use std::sync::Arc;
//! # let mut config = ballista_executor::executor_process::ExecutorProcessConfig::default();
//! let codec = plancast_ballista::Codec::new(config.override_physical_codec.take());
//! config.override_physical_codec = Some(Arc::new(codec.store("ballista")));
//! ```
//!
//! [Apache DataFusion Ballista]: https://datafusion.apache.org/ballista/

#![warn(missing_docs)]

mod codec;
mod delta;
mod options;
mod scheduler;
mod wire;

pub use codec::Codec;
pub use plancast::Credentials;
pub use scheduler::{Launcher, LauncherBuilder, Stats, create_scheduler};
