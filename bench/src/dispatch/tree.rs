//! An engine's plan, as trees of operators. The same structs go through prost and through rkyv.

pub const STAGES: usize = 8;

#[derive(Clone, prost::Message, rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "bench.Node/1")]
#[rkyv(serialize_bounds(__S: rkyv::ser::Writer + rkyv::ser::Allocator, __S::Error: rkyv::rancor::Source))]
#[rkyv(bytecheck(bounds(__C: rkyv::validation::ArchiveContext, __C::Error: rkyv::rancor::Source)))]
pub struct Node {
    #[prost(uint32, tag = "1")]
    pub kind: u32,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(uint64, repeated, tag = "3")]
    pub values: Vec<u64>,
    #[prost(message, repeated, tag = "4")]
    #[rkyv(omit_bounds)]
    pub children: Vec<Node>,
}

/// What every stage needs.
#[derive(Clone, prost::Message, rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "bench.Common/2")]
pub struct Common {
    /// Differs in each round, so that no plan is found in a cache.
    #[prost(uint64, tag = "1")]
    pub query: u64,
    /// The range table, with each relation's columns, and the session's settings.
    #[prost(message, repeated, tag = "2")]
    pub catalog: Vec<Node>,
}

#[derive(Clone, prost::Message)]
pub struct Tree {
    #[prost(message, required, tag = "1")]
    pub common: Common,
    #[prost(message, repeated, tag = "2")]
    pub stages: Vec<Node>,
}

/// Visits every node, as an executor does when it starts. Both forms give the same number.
fn visit(kind: u32, name: &str, parts: impl Iterator<Item = u64>) -> u64 {
    let own = u64::from(kind) + name.len() as u64 + u64::from(name.bytes().next().unwrap_or(0));
    parts.fold(own, |hash, part| hash.wrapping_mul(31).wrapping_add(part))
}

impl Node {
    pub fn walk(&self) -> u64 {
        let children = self.children.iter().map(Self::walk);
        visit(
            self.kind,
            &self.name,
            self.values.iter().copied().chain(children),
        )
    }

    pub fn count(&self) -> usize {
        1 + self.children.iter().map(Self::count).sum::<usize>()
    }
}

impl ArchivedNode {
    pub fn walk(&self) -> u64 {
        let values = self.values.iter().map(|value| value.to_native());
        visit(
            self.kind.into(),
            &self.name,
            values.chain(self.children.iter().map(Self::walk)),
        )
    }
}

impl Common {
    pub fn walk(&self) -> u64 {
        let catalog = self.catalog.iter().map(Node::walk);
        catalog.fold(self.query, u64::wrapping_add)
    }
}

impl ArchivedCommon {
    pub fn walk(&self) -> u64 {
        let catalog = self.catalog.iter().map(ArchivedNode::walk);
        catalog.fold(self.query.into(), u64::wrapping_add)
    }
}

impl Tree {
    /// About 60 KB as protobuf. Each stage is a chain of 18 operators with 14 columns each, and a
    /// tenth of the plan is common: 12 relations with 16 columns each, and 24 settings.
    pub fn synthetic() -> Self {
        const OPERATORS: [&str; 5] = ["Seq Scan", "Hash Join", "Hash", "Sort", "HashAggregate"];
        const COLUMNS: [&str; 6] = [
            "l_orderkey",
            "l_extendedprice",
            "o_orderdate",
            "c_mktsegment",
            "ps_supplycost",
            "n_name",
        ];
        const RELATIONS: [&str; 4] = ["lineitem", "orders", "customer", "partsupp"];
        const SETTINGS: [&str; 3] = ["statement_timeout", "work_mem", "search_path"];

        let mut random = fastrand::Rng::with_seed(1);
        let mut node = |names: &[&str], children| {
            let kind = random.usize(..names.len());
            let values = vec![
                random.u64(16..2000),
                random.u64(..30),
                random.u64(..100_000),
            ];
            Node {
                kind: kind as u32 + 1,
                name: names[kind].into(),
                values,
                children,
            }
        };

        let mut stages = Vec::new();
        for _ in 0..STAGES {
            let mut input = None;
            for _ in 0..18 {
                let mut children = Vec::new();
                for _ in 0..14 {
                    children.push(node(&COLUMNS, Vec::new()));
                }
                children.extend(input);
                input = Some(node(&OPERATORS, children));
            }
            stages.extend(input);
        }

        let mut catalog = Vec::new();
        for _ in 0..12 {
            let columns = (0..16).map(|_| node(&COLUMNS, Vec::new())).collect();
            catalog.push(node(&RELATIONS, columns));
        }
        for _ in 0..24 {
            catalog.push(node(&SETTINGS, Vec::new()));
        }

        Self {
            common: Common { query: 0, catalog },
            stages,
        }
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn the_synthetic_plan_is_60_kb_in_eight_stages() {
        let tree = Tree::synthetic();
        assert_eq!(tree.stages.len(), 8);
        assert!(
            (58_000..62_000).contains(&tree.encoded_len()),
            "{}",
            tree.encoded_len()
        );
    }
}
