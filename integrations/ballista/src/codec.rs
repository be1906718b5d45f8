//! The executor's side: turns a packed plan back into the task's own.

use std::fmt;
use std::sync::Arc;

use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{AggregateUDF, HigherOrderUDF, ScalarUDF, WindowUDF};
use datafusion::physical_expr_common::physical_expr::proto_decode::PhysicalExprDecodeCtx;
use datafusion::physical_expr_common::physical_expr::proto_encode::PhysicalExprEncodeCtx;
use datafusion::physical_plan::{ExecutionPlan, PhysicalExpr};
use datafusion_proto::physical_plan::{
    AsExecutionPlan, PhysicalExtensionCodec, PhysicalPlanDecodeContext,
    PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::PhysicalPlanNode;
use parking_lot::Mutex;
use plancast::{Key, Reader, Store, View};

use crate::wire::{Delta, Packed};
use crate::{delta, options};

/// An executor's physical codec. It resolves the plans that a [`Launcher`](crate::Launcher)
/// sends, and leaves everything else to the codec that it wraps.
///
/// It never waits for the store, as Ballista calls it on an async thread. When something is
/// missing it rejects the task, which the launcher then sends again in a plainer form.
pub struct Codec {
    inner: Arc<dyn PhysicalExtensionCodec>,
    store: Option<String>,
    reader: Mutex<Option<Reader>>,
}

impl Codec {
    /// Wraps the codec that the executor would otherwise use. `None` stands for Ballista's own.
    pub fn new(inner: Option<Arc<dyn PhysicalExtensionCodec>>) -> Self {
        let inner = inner.unwrap_or_else(|| Arc::new(BallistaPhysicalExtensionCodec::default()));
        Self {
            inner,
            store: None,
            reader: Mutex::new(None),
        }
    }

    /// Names the store that this host's writer fills. It is opened when a task needs it, so the
    /// writer may start later. Without one, only plans inside the launch message resolve.
    #[must_use]
    pub fn store(mut self, name: impl Into<String>) -> Self {
        self.store = Some(name.into());
        self
    }

    fn unpack(&self, packed: Packed, context: &TaskContext) -> Result<Vec<u8>> {
        if packed
            .options_digest
            .is_some_and(|it| it != options::digest(context.session_config()))
        {
            return exec_err!(
                "this executor's default session options differ from the scheduler's, \
                 so it needs all options with each task"
            );
        }

        let base = match packed.base {
            Some(key) => self.expand_stored(&[], &key)?,
            None => Vec::new(),
        };
        match packed.delta {
            Some(Delta::Inline(frame)) => expand(&base, &frame),
            Some(Delta::Stored(key)) => self.expand_stored(&base, &key),
            None => Ok(base),
        }
    }

    fn expand_stored(&self, base: &[u8], key: &str) -> Result<Vec<u8>> {
        let Some(store) = &self.store else {
            return exec_err!(
                "the plan is in a plancast store; give this executor the store's name"
            );
        };

        let unreadable = |error| exec_datafusion_err!("cannot read plan {key}: {error}");
        let key = key.parse().map_err(unreadable)?;
        match self.view(store, key).map_err(unreadable)? {
            Some(view) => expand(base, view.bytes().map_err(unreadable)?),
            None => exec_err!(
                "plan {key} is not in store {store}: its job has ended, its writer has died, \
                 or the scheduler maps this executor to another host's writer"
            ),
        }
    }

    fn view(&self, store: &str, key: Key) -> plancast::Result<Option<View>> {
        let attached = self.reader.lock().clone();
        if let Some(Ok(Some(view))) = attached.map(|reader| reader.try_view(key)) {
            return Ok(Some(view));
        }

        // A restarted writer may have made a new store under the old name.
        let reader = Store::open(store)?.reader()?;
        *self.reader.lock() = Some(reader.clone());
        reader.try_view(key)
    }
}

fn expand(base: &[u8], frame: &[u8]) -> Result<Vec<u8>> {
    delta::decode(base, frame).map_err(|error| exec_datafusion_err!("damaged plan: {error}"))
}

impl fmt::Debug for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Codec")
            .field("inner", &self.inner)
            .field("store", &self.store)
            .finish()
    }
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> Result<$output> {
            self.inner.$name($($argument),*)
        }
    )*};
}

// A method that DataFusion adds must be forwarded too, or its default would hide the user's.
#[warn(clippy::missing_trait_methods)]
impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        node: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let Some(packed) = Packed::from_node(node) else {
            return self.inner.try_decode(node, inputs, context, converter);
        };

        let packed = packed.map_err(|error| exec_datafusion_err!("damaged plan: {error}"))?;
        let plan = PhysicalPlanNode::try_decode(&self.unpack(packed, context)?)?;
        let context = PhysicalPlanDecodeContext::new(context, &*self.inner);
        converter.proto_to_execution_plan(&plan, &context)
    }

    forward! {
        fn try_encode(
            node: Arc<dyn ExecutionPlan>,
            out: &mut Vec<u8>,
            converter: &dyn PhysicalProtoConverterExtension
        ) -> ();
        fn try_decode_expr(
            bytes: &[u8],
            inputs: &[Arc<dyn PhysicalExpr>],
            context: &PhysicalExprDecodeCtx<'_>
        ) -> Arc<dyn PhysicalExpr>;
        fn try_encode_expr(
            node: &Arc<dyn PhysicalExpr>,
            out: &mut Vec<u8>,
            context: &PhysicalExprEncodeCtx<'_>
        ) -> ();
        fn try_decode_udf(name: &str, bytes: &[u8]) -> Arc<ScalarUDF>;
        fn try_encode_udf(node: &ScalarUDF, out: &mut Vec<u8>) -> ();
        fn try_decode_udaf(name: &str, bytes: &[u8]) -> Arc<AggregateUDF>;
        fn try_encode_udaf(node: &AggregateUDF, out: &mut Vec<u8>) -> ();
        fn try_decode_udwf(name: &str, bytes: &[u8]) -> Arc<WindowUDF>;
        fn try_encode_udwf(node: &WindowUDF, out: &mut Vec<u8>) -> ();
        fn try_decode_higher_order_function(name: &str, bytes: &[u8]) -> Arc<HigherOrderUDF>;
        fn try_encode_higher_order_function(node: &HigherOrderUDF, out: &mut Vec<u8>) -> ();
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::datatypes::Schema;
    use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
    use datafusion_proto::protobuf::PhysicalExtensionNode;
    use datafusion_proto::protobuf::physical_plan_node::PhysicalPlanType;
    use prost::Message;

    use super::*;

    #[derive(Debug)]
    struct UsersCodec;

    impl PhysicalExtensionCodec for UsersCodec {
        fn try_decode(
            &self,
            node: &[u8],
            _: &[Arc<dyn ExecutionPlan>],
            _: &TaskContext,
            _: &dyn PhysicalProtoConverterExtension,
        ) -> Result<Arc<dyn ExecutionPlan>> {
            assert_eq!(node, b"the user's node");
            Ok(Arc::new(PlaceholderRowExec::new(Arc::new(Schema::empty()))))
        }

        fn try_encode(
            &self,
            node: Arc<dyn ExecutionPlan>,
            _: &mut Vec<u8>,
            _: &dyn PhysicalProtoConverterExtension,
        ) -> Result<()> {
            exec_err!("{} is not the user's", node.name())
        }
    }

    fn decode(codec: &Codec, plan: &[u8]) -> Result<Arc<dyn ExecutionPlan>> {
        PhysicalPlanNode::try_decode(plan)?.try_into_physical_plan(&TaskContext::default(), codec)
    }

    #[test]
    fn the_users_codec_decodes_its_nodes_in_plain_and_in_packed_plans() {
        let node = PhysicalExtensionNode {
            node: b"the user's node".to_vec(),
            inputs: vec![],
        };
        let plain = PhysicalPlanNode {
            physical_plan_type: Some(PhysicalPlanType::Extension(node)),
        };
        let plain = plain.encode_to_vec();
        let delta = Some(Delta::Inline(delta::encode(&[], &plain).unwrap()));
        let packed = Packed {
            delta,
            ..Packed::default()
        }
        .to_plan();

        let codec = Codec::new(Some(Arc::new(UsersCodec)));
        for plan in [plain, packed] {
            assert_eq!(decode(&codec, &plan).unwrap().name(), "PlaceholderRowExec");
        }
    }

    #[test]
    fn an_executor_without_a_store_says_what_it_lacks() {
        let packed = Packed {
            base: Some("any".into()),
            ..Packed::default()
        }
        .to_plan();
        let error = decode(&Codec::new(None), &packed).unwrap_err();
        assert!(error.to_string().contains("the store's name"), "{error}");
    }
}
