//! What coordinators and writers say to each other: frames and messages. There is no socket, thread
//! or clock here: bytes come in through `Read` and leave through `Write`.

pub(crate) mod frame;
pub(crate) mod message;
pub(crate) mod wire_plan;
