//! Cuts a tree of nodes into slices, at its Motions and InitPlans.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::node::{InitSlice, Label, Motion, Node};
use super::{
    Edge, Error, MAX_PROCESSES, Operator, Placement, SharedScan, Slice, Statement, excerpt,
};

/// The place of a node in the plan.
#[derive(Clone, Copy, Default)]
struct Place {
    slice: u32,
    depth: usize,
    /// Greenplum prints a SubPlan or InitPlan again under each node that uses it.
    repeated: bool,
}

/// A slice whose placement and round are not yet settled.
struct Draft {
    placement: Placement,
    /// The top slice of its round.
    top: u32,
    operators: Vec<Operator>,
}

#[derive(PartialEq, Eq, Hash)]
enum InitPlanId {
    Number(u32),
    Slice(u32),
    Node(usize),
}

#[derive(Default)]
struct Cutter {
    drafts: BTreeMap<u32, Draft>,
    edges: BTreeMap<u32, Edge>,
    initplans: HashSet<InitPlanId>,
    /// The slice that fills each share.
    producers: HashMap<u32, u32>,
    /// Each share with a slice that scans it.
    scans: BTreeSet<(u32, u32)>,
}

pub fn statement(mut nodes: Vec<Node>) -> Result<Statement, Error> {
    let inputs = count_inputs(&nodes)?;
    reveal_hidden_slices(&mut nodes);

    let mut cutter = Cutter::default();
    cutter.add_slice(0, Placement::Coordinator, 0);
    // For each ancestor: its place, and the top slice of the round that it began.
    let mut ancestors: Vec<(Place, Option<u32>)> = Vec::new();
    // A round is listed when its subtree ends, which puts the InitPlans inside it first.
    let mut tops = Vec::new();
    let mut modified = None;
    for (index, node) in nodes.iter().enumerate() {
        tops.extend(
            ancestors
                .drain(node.depth..)
                .rev()
                .filter_map(|(_, top)| top),
        );
        let mut place = ancestors.last().map_or(Place::default(), |&(up, _)| Place {
            depth: up.depth + 1,
            ..up
        });
        let top = cutter.enter_initplan(index, node, &mut place);
        if let Some(motion) = &node.motion {
            place = cutter.enter_motion(node, motion, place)?;
        }
        if place.slice == 0 {
            modified = modified.or(node.modified_table());
        }
        cutter.add_operator(node, place, inputs[index]);
        ancestors.push((place, top));
    }
    tops.extend(ancestors.into_iter().rev().filter_map(|(_, top)| top));
    tops.push(0);

    let printed = nodes
        .first()
        .filter(|root| root.motion.is_none())
        .map(printed_placement)
        .transpose()?
        .flatten();
    let top_placement = printed.unwrap_or_else(|| cutter.infer_top_placement(modified));
    Ok(cutter.finish(top_placement, &tops))
}

/// Counts each node's children, subplans aside. A Motion has one unless the plan is cut short or has lost its shape.
fn count_inputs(nodes: &[Node]) -> Result<Vec<usize>, Error> {
    let mut inputs = vec![0; nodes.len()];
    let mut ancestors = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        ancestors.truncate(node.depth);
        if let (Some(&parent), None) = (ancestors.last(), &node.label) {
            inputs[parent] += 1;
        }
        ancestors.push(index);
    }
    match nodes
        .iter()
        .zip(&inputs)
        .find(|&(node, &count)| node.motion.is_some() && count != 1)
    {
        Some((node, count)) => Err(Error::at(
            node.line,
            format!(
                "{} has {count} inputs instead of one; save the whole plan, with its indentation",
                excerpt(&node.name)
            ),
        )),
        None => Ok(inputs),
    }
}

/// Slices are numbered without gaps, so a hidden one has a number that no other has. Cloudberry gives it the one
/// before its Motion's; Greenplum 6 numbers InitPlans in order, after all Motions.
fn reveal_hidden_slices(nodes: &mut [Node]) {
    let mut used = HashSet::from([0]);
    for node in nodes.iter() {
        used.extend(node.motion.as_ref().map(|motion| motion.slice));
        if let Some(Label::InitPlan {
            slice: InitSlice::Printed(slice),
            ..
        }) = node.label
        {
            used.insert(slice);
        }
    }
    let mut candidates = 1..=u32::MAX;
    let mut above_motion = HashMap::new();
    for node in nodes {
        if let (
            Some(Label::InitPlan {
                slice: slice @ InitSlice::Hidden,
                ..
            }),
            Some(motion),
        ) = (&mut node.label, &node.motion)
        {
            let free = || {
                [motion.slice - 1]
                    .into_iter()
                    .chain(&mut candidates)
                    .find(|&number| used.insert(number))
            };
            *slice = above_motion
                .entry(motion.slice)
                .or_insert_with(free)
                .map_or(InitSlice::Enclosing, InitSlice::Printed);
        }
    }
}

fn printed_placement(root: &Node) -> Result<Option<Placement>, Error> {
    match root.segments {
        None => Ok(None),
        Some(0) => Ok(Some(Placement::Coordinator)),
        Some(count @ ..=MAX_PROCESSES) => Ok(Some(Placement::on_segments(count))),
        Some(count) => Err(Error::at(
            root.line,
            format!("{count} segments are over the limit of {MAX_PROCESSES}"),
        )),
    }
}

impl Cutter {
    fn add_slice(&mut self, number: u32, placement: Placement, top: u32) {
        self.drafts.insert(
            number,
            Draft {
                placement,
                top,
                operators: Vec::new(),
            },
        );
    }

    /// Moves `place` into the InitPlan that `node` heads, and returns its slice if that begins a round.
    fn enter_initplan(&mut self, index: usize, node: &Node, place: &mut Place) -> Option<u32> {
        let Some(Label::InitPlan { number, slice }) = node.label else {
            return None;
        };
        let slice = if let InitSlice::Printed(slice) = slice {
            Some(slice)
        } else {
            None
        };
        let id = number
            .map(InitPlanId::Number)
            .or(slice.map(InitPlanId::Slice));
        self.initplans.insert(id.unwrap_or(InitPlanId::Node(index)));

        let slice = slice.filter(|&slice| slice != place.slice)?;
        *place = Place {
            slice,
            depth: 0,
            repeated: self.drafts.contains_key(&slice),
        };
        (!place.repeated).then(|| {
            self.add_slice(slice, Placement::Coordinator, slice);
            slice
        })
    }

    fn enter_motion(&mut self, node: &Node, motion: &Motion, above: Place) -> Result<Place, Error> {
        let &Motion {
            ref kind,
            slice,
            senders,
            receivers,
        } = motion;
        let repeated = self.drafts.contains_key(&slice);
        if !repeated {
            // A slice that is printed without segments reads the catalog or a function in the coordinator.
            let in_coordinator = senders == 1 && node.segments.unwrap_or(0) == 0;
            let placement = if in_coordinator {
                Placement::Coordinator
            } else {
                Placement::on_segments(senders)
            };
            self.add_slice(slice, placement, self.drafts[&above.slice].top);
            self.edges.insert(
                slice,
                Edge {
                    sender: slice,
                    receiver: above.slice,
                    kind: kind.clone(),
                    senders,
                    receivers,
                },
            );
        } else if slice == above.slice
            || self
                .edges
                .get(&slice)
                .is_none_or(|first| first.kind != *kind)
        {
            let reason = format!(
                "slice {slice} already belongs to another Motion or InitPlan; are two plans mixed?"
            );
            return Err(Error::at(node.line, reason));
        }
        Ok(Place {
            slice,
            depth: 0,
            repeated,
        })
    }

    fn add_operator(&mut self, node: &Node, place: Place, inputs: usize) {
        let Some(draft) = self
            .drafts
            .get_mut(&place.slice)
            .filter(|_| !place.repeated)
        else {
            return;
        };
        draft.operators.push(Operator {
            name: node.name.clone(),
            depth: place.depth,
        });
        if let Some(share) = node.share {
            self.scans.insert((share, place.slice));
            if inputs > 0 {
                self.producers.entry(share).or_insert(place.slice);
            }
        }
    }

    /// Text does not say where slice 0 runs. What it receives does, or else the table that it modifies.
    fn infer_top_placement(&self, modified: Option<&str>) -> Placement {
        let widest = self
            .edges
            .values()
            .filter(|edge| edge.receiver == 0)
            .max_by_key(|edge| edge.receivers);
        let is_catalog = |table: &str| {
            ["pg_", "information_schema."]
                .iter()
                .any(|start| table.starts_with(start))
        };
        match (widest, modified) {
            (Some(edge), _) if edge.receivers > 1 => Placement::Segments(edge.receivers),
            (Some(edge), _) if edge.kind.ends_with("gather") => Placement::Coordinator,
            (_, Some(table)) if is_catalog(table) => Placement::Coordinator,
            (Some(edge), None) if edge.kind.ends_with("redistribute") => Placement::Singleton,
            (Some(_), Some(_)) => Placement::Singleton,
            (None, Some(_)) => Placement::AllSegments,
            (_, None) => Placement::Coordinator,
        }
    }

    fn finish(mut self, top_placement: Placement, tops: &[u32]) -> Statement {
        let rounds: HashMap<u32, usize> = tops.iter().copied().zip(0..).collect();
        let slices = self.drafts.into_iter().map(
            |(
                number,
                Draft {
                    placement,
                    top,
                    operators,
                },
            )| Slice {
                number,
                placement: if number == 0 {
                    top_placement
                } else {
                    placement
                },
                round: rounds[&top],
                operators,
            },
        );
        let shared_scans = self.scans.into_iter().filter_map(|(share, consumer)| {
            // Scans of one share belong together even if the plan leaves out which of them fills it.
            let producer = *self.producers.entry(share).or_insert(consumer);
            (producer != consumer).then_some(SharedScan {
                share,
                producer,
                consumer,
            })
        });
        Statement {
            slices: slices.collect(),
            edges: self.edges.into_values().collect(),
            shared_scans: shared_scans.collect(),
            initplans: self.initplans.len(),
            rounds: tops.len(),
        }
    }
}
