use std::net::{IpAddr, TcpListener};
use std::num::{NonZeroU16, NonZeroUsize};
use std::sync::Arc;

use ballista_core::config::TaskSchedulingPolicy;
use ballista_core::utils::default_config_producer;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use plancast_ballista::Codec;

use crate::{GRPC_MESSAGE_BYTES, Result, assignment, external_host, url_host};

#[derive(clap::Args)]
pub struct Options {
    /// The store that this host's `plancast writer` fills.
    #[arg(long, value_name = "NAME")]
    store: Option<String>,
    /// The scheduler's host.
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    scheduler_host: String,
    /// The scheduler's port.
    #[arg(long, value_name = "PORT", default_value = "50050")]
    scheduler_port: NonZeroU16,
    /// The address to listen on. Ballista lets in anyone who can reach it.
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    bind_host: IpAddr,
    /// The port of the Flight service, which serves results.
    #[arg(long, value_name = "PORT", default_value = "50051")]
    bind_port: NonZeroU16,
    /// The port on which tasks arrive.
    #[arg(long, value_name = "PORT", default_value = "50052")]
    bind_grpc_port: NonZeroU16,
    /// The name under which others reach this executor [default: the bind host]
    #[arg(long, value_name = "HOST")]
    external_host: Option<String>,
    /// This executor's id [default: a random one]
    #[arg(long)]
    id: Option<String>,
    /// How many partitions to work on at once [default: the number of cores]
    #[arg(long, value_name = "N")]
    vcores: Option<NonZeroUsize>,
    /// The memory for queries; 0 lifts the limit [default: 70% of the host's]
    #[arg(long, value_name = "BYTES")]
    memory_pool_size: Option<u64>,
    /// Where shuffle files go [default: a temporary directory]
    #[arg(long, value_name = "DIR")]
    work_dir: Option<String>,
    /// Changes the default of a session option. May be repeated.
    #[arg(long, value_name = "OPTION=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// The largest gRPC message to receive.
    #[arg(long, value_name = "BYTES", default_value_t = GRPC_MESSAGE_BYTES)]
    grpc_max_message_size: u32,
    /// Decodes plans as Ballista does by itself, for comparison.
    #[arg(long, conflicts_with = "store")]
    stock: bool,
}

pub async fn run(options: Options) -> Result {
    // Ballista names no port when one is taken, and for the Flight port it exits with success.
    for (flag, port) in [
        ("--bind-port", options.bind_port),
        ("--bind-grpc-port", options.bind_grpc_port),
    ] {
        TcpListener::bind((options.bind_host, port.get())).map_err(|e| {
            format!("cannot listen on port {port}: {e}; choose another with {flag}")
        })?;
    }

    let mut session = default_config_producer();
    for (option, value) in &options.set {
        session
            .options_mut()
            .set(option, value)
            .map_err(|e| format!("--set {option}: {e}"))?;
    }

    let mut codec = Codec::new(None);
    if let Some(store) = options.store {
        codec = codec.store(store);
    }

    let defaults = ExecutorProcessConfig::default();
    let mut config = ExecutorProcessConfig {
        executor_id: options.id.unwrap_or_else(|| defaults.executor_id.clone()),
        scheduler_host: options.scheduler_host,
        scheduler_port: options.scheduler_port.get(),
        bind_host: url_host(options.bind_host),
        port: options.bind_port.get(),
        grpc_port: options.bind_grpc_port.get(),
        external_host: Some(external_host(options.bind_host, options.external_host)?),
        vcores: options.vcores.map_or(defaults.vcores, NonZeroUsize::get),
        memory_pool_size: options.memory_pool_size,
        work_dir: options.work_dir,
        grpc_max_decoding_message_size: options.grpc_max_message_size,
        task_scheduling_policy: TaskSchedulingPolicy::PushStaged,
        override_config_producer: Some(Arc::new(move || session.clone())),
        ..defaults
    };
    if !options.stock {
        config.override_physical_codec = Some(Arc::new(codec));
    }
    Ok(start_executor_process(Arc::new(config)).await?)
}
