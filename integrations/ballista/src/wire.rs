//! What stands in a launch message in place of a task's plan.

use datafusion_proto::protobuf::physical_plan_node::PhysicalPlanType;
use datafusion_proto::protobuf::{PhysicalExtensionNode, PhysicalPlanNode};
use prost::{DecodeError, Message, Oneof};

/// Sets our extension node apart from those of other codecs. No protobuf message starts with a
/// zero, so an executor without our codec rejects the task, and then gets the plain plan.
/// A change that older executors would misread needs a new last byte.
const MAGIC: &[u8] = b"\0plancast1";

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Packed {
    /// The key of the stage's base plan, which the store holds compressed.
    #[prost(string, optional, tag = "1")]
    pub base: Option<String>,
    /// Absent when the task's plan is the base itself.
    #[prost(oneof = "Delta", tags = "2, 3")]
    pub delta: Option<Delta>,
    /// Present when session options were left out: what the executor's must add up to.
    #[prost(fixed64, optional, tag = "4")]
    pub options_digest: Option<u64>,
}

#[derive(Clone, PartialEq, Oneof)]
pub(crate) enum Delta {
    #[prost(bytes, tag = "2")]
    Inline(Vec<u8>),
    /// The key under which the store holds it.
    #[prost(string, tag = "3")]
    Stored(String),
}

impl Packed {
    /// Encodes a plan whose only node is this one.
    pub fn to_plan(&self) -> Vec<u8> {
        let node = [MAGIC, &self.encode_to_vec()].concat();
        let extension = PhysicalPlanType::Extension(PhysicalExtensionNode {
            node,
            inputs: vec![],
        });
        PhysicalPlanNode {
            physical_plan_type: Some(extension),
        }
        .encode_to_vec()
    }

    /// Decodes an extension node, or gives `None` for another codec's.
    pub fn from_node(node: &[u8]) -> Option<Result<Self, DecodeError>> {
        node.strip_prefix(MAGIC).map(Self::decode)
    }
}
