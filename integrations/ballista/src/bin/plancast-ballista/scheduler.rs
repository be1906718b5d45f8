use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ballista_core::config::TaskSchedulingPolicy;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process;
use plancast_ballista::{Credentials, Launcher, create_scheduler};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::{GRPC_MESSAGE_BYTES, Result, assignment};

#[derive(clap::Args)]
pub struct Options {
    /// The address to listen on. Ballista lets in anyone who can reach it.
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    bind_host: IpAddr,
    /// The port for clients and executors.
    #[arg(long, value_name = "PORT", default_value_t = 50050)]
    bind_port: u16,
    /// The name under which executors reach this scheduler [default: the bind host]
    #[arg(long, value_name = "HOST")]
    external_host: Option<String>,
    /// Each executor's writer listens on this port of the executor's own host.
    #[arg(long, value_name = "PORT", requires = "token_file")]
    writer_port: Option<u16>,
    /// The writer of the executors with this id, HOST:PORT or host. May be repeated.
    #[arg(long, value_name = "EXECUTORS=ADDRESS", value_parser = assignment)]
    writer: Vec<(String, String)>,
    /// The file with the token that the writers expect.
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// How long a task waits for a writer before its plan goes inline [default: 2s]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    publish_timeout: Option<Duration>,
    /// The largest gRPC message to send or receive.
    #[arg(long, value_name = "BYTES", default_value_t = GRPC_MESSAGE_BYTES)]
    grpc_max_message_size: u32,
    /// Launches tasks as Ballista does by itself, for comparison.
    #[arg(long, conflicts_with_all = ["writer_port", "writer", "token_file", "publish_timeout"])]
    stock: bool,
}

pub async fn run(options: Options) -> Result {
    let ip = options.bind_host;
    let port = options.bind_port;
    let listener = TcpListener::bind((ip, port)).await.map_err(|error| {
        format!("cannot listen on port {port} of {ip}: {error}; see --bind-host and --bind-port")
    })?;
    let address = listener.local_addr()?;

    let config = Arc::new(SchedulerConfig {
        bind_host: ip.to_string(),
        bind_port: address.port(),
        external_host: crate::external_host(ip, options.external_host.clone())?,
        scheduling_policy: TaskSchedulingPolicy::PushStaged,
        grpc_server_max_decoding_message_size: options.grpc_max_message_size,
        grpc_server_max_encoding_message_size: options.grpc_max_message_size,
        grpc_client_max_message_size: options.grpc_max_message_size,
        ..SchedulerConfig::default()
    });

    let cluster = BallistaCluster::new_from_config(&config).await?;
    let (scheduler, launcher) = if options.stock {
        (
            scheduler_process::create_scheduler(cluster, config).await?,
            None,
        )
    } else {
        let launcher = launcher(options)?.build(&cluster, &config).await?;
        (
            create_scheduler(cluster, config, launcher.clone()).await?,
            Some(launcher),
        )
    };

    let mut report = signal(SignalKind::user_defined1())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut service = std::pin::pin!(scheduler_process::start_grpc_service_with_listener(
        listener, scheduler
    ));

    log::info!("the scheduler listens on {address}");
    loop {
        tokio::select! {
            outcome = &mut service => return Ok(outcome?),
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
            _ = report.recv() => if let Some(launcher) = &launcher {
                // A closed output is no reason to stop a cluster.
                let _ = writeln!(std::io::stdout(), "{}", launcher.stats());
            },
        }
    }
}

fn launcher(options: Options) -> Result<plancast_ballista::LauncherBuilder> {
    let mut launcher = Launcher::builder();
    if let Some(port) = options.writer_port {
        launcher = launcher.writer_port(port);
    } else if options.writer.is_empty() {
        log::info!("without --writer-port or --writer, plans are compressed but not shared");
    }
    for (executors, address) in options.writer {
        launcher = launcher.writer(executors, address);
    }
    if let Some(path) = options.token_file {
        launcher = launcher.credentials(Credentials::new().token_file(path)?);
    }
    if let Some(timeout) = options.publish_timeout {
        launcher = launcher.publish_timeout(timeout);
    }
    Ok(launcher)
}
