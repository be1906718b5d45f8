//! iceoryx2's set-up: its recommended `ipc` service, with the settings of its own latency benchmark
//! (no history, a buffer of one sample, a static segment sized in advance).

use anyhow::Result;
use iceoryx2::port::listener::Listener;
use iceoryx2::port::notifier::Notifier;
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::{event, publish_subscribe};

use crate::harness::scratch::Paths;

pub type Output = Publisher<ipc::Service, [u8], ()>;
pub type Input = Subscriber<ipc::Service, [u8], ()>;

pub struct Peer {
    node: Node<ipc::Service>,
    readers: usize,
}

impl Peer {
    pub fn join(paths: &Paths, readers: u32) -> Result<Self> {
        set_log_level(LogLevel::Error);

        let mut config = Config::default();
        config
            .global
            .set_root_path(&Path::new(paths.path("").as_os_str().as_encoded_bytes())?);
        config.global.prefix = FileName::new(paths.prefixed("").as_bytes())?;
        // These scans are outside the timed path, and make starting 256 nodes quadratic.
        config.global.node.cleanup_dead_nodes_on_creation = false;
        config.global.node.cleanup_dead_nodes_on_destruction = false;
        config.global.service.cleanup_dead_nodes_on_open = false;

        let builder = NodeBuilder::new().config(&config);
        let node = builder
            .signal_handling_mode(SignalHandlingMode::Disabled)
            .create()?;
        Ok(Self {
            node,
            readers: readers as usize,
        })
    }

    pub fn output(&self, topic: &str, bytes: usize) -> Result<Output> {
        let topic = self.topic(topic)?;
        Ok(topic
            .publisher_builder()
            .initial_max_slice_len(bytes)
            .max_loaned_samples(1)
            // A round's sample is returned before the next is loaned. The default provides for each
            // subscriber holding different ones, which would reserve gigabytes.
            .override_sample_preallocation(|_| 4)
            .create()?)
    }

    pub fn input(&self, topic: &str) -> Result<Input> {
        Ok(self.topic(topic)?.subscriber_builder().create()?)
    }

    pub fn notifier(&self) -> Result<Notifier<ipc::Service>> {
        Ok(self.event()?.notifier_builder().create()?)
    }

    pub fn listener(&self) -> Result<Listener<ipc::Service>> {
        Ok(self.event()?.listener_builder().create()?)
    }

    fn topic(&self, name: &str) -> Result<publish_subscribe::PortFactory<ipc::Service, [u8], ()>> {
        let service = self
            .node
            .service_builder(&name.try_into()?)
            .publish_subscribe::<[u8]>();
        Ok(service
            .max_nodes(self.readers + 1)
            .max_publishers(1)
            .max_subscribers(self.readers)
            .history_size(0)
            .subscriber_max_buffer_size(1)
            .subscriber_max_borrowed_samples(1)
            // As plancast's payloads are, so that copies and reads are equally fast.
            .payload_alignment(Alignment::new(64).expect("a power of two"))
            .open_or_create()?)
    }

    fn event(&self) -> Result<event::PortFactory<ipc::Service>> {
        let service = self.node.service_builder(&"published".try_into()?).event();
        Ok(service
            .max_nodes(self.readers + 1)
            .max_notifiers(1)
            .max_listeners(self.readers)
            // A listener scans every possible id, and one is enough.
            .event_id_max_value(1)
            .open_or_create()?)
    }
}

pub fn send(output: &Output, bytes: &[u8]) -> Result<()> {
    output
        .loan_slice_uninit(bytes.len())?
        .write_from_slice(bytes)
        .send()?;
    Ok(())
}
