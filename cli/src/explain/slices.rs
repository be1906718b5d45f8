//! Cuts a tree of nodes into slices, at its Motions and InitPlans.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::error::{Error, excerpt};
use super::model::{Edge, Operator, Placement, SharedScan, Slice, Statement};
use super::node::{InitSlice, Label, MAX_PROCESSES, Motion, Node, count_inputs};

/// The place of a node in the plan.
#[derive(Clone, Copy, Default)]
struct Place {
    slice: u32,
    depth: usize,
    /// Greenplum prints a SubPlan or InitPlan again under each node that uses it.
    repeated: bool,
}

/// A node whose subtree has not ended yet.
struct Ancestor {
    place: Place,
    /// The top slice of the round that it began, if it heads an InitPlan with one.
    round_top: Option<u32>,
}

/// A slice whose round is not yet settled.
struct Draft {
    placement: Placement,
    /// The top slice of its round.
    round_top: u32,
    operators: Vec<Operator>,
}

/// What tells one InitPlan from another, which depends on how much the plan prints.
#[derive(PartialEq, Eq, Hash)]
enum InitPlanId {
    Number(u32),
    Slice(u32),
    Node(usize),
}

#[derive(Default)]
struct Cutter {
    ancestors: Vec<Ancestor>,
    /// The top slice of each round, in the order in which they run.
    round_tops: Vec<u32>,
    drafts: BTreeMap<u32, Draft>,
    edges: BTreeMap<u32, Edge>,
    initplans: HashSet<InitPlanId>,
    /// The slice that fills each share.
    producers: HashMap<u32, u32>,
    /// Each share with a slice that scans it.
    scans: BTreeSet<(u32, u32)>,
}

/// `nodes` has at least the root.
pub fn statement(mut nodes: Vec<Node>) -> Result<Statement, Error> {
    let inputs = count_inputs(&nodes);
    check_motion_inputs(&nodes, &inputs)?;
    reveal_hidden_slices(&mut nodes);

    let mut cutter = Cutter::default();
    cutter.add_slice(0, Placement::Coordinator, 0);
    let mut modified_table = None;
    for (index, node) in nodes.iter().enumerate() {
        let place = cutter.enter(index, node)?;
        cutter.add_operator(node, place, inputs[index]);

        if place.slice == 0 && modified_table.is_none() {
            modified_table = node.modified_table();
        }
    }

    let top_placement = match printed_placement(&nodes[0])? {
        Some(placement) => placement,
        None => cutter.infer_top_placement(modified_table),
    };
    Ok(cutter.finish(top_placement))
}

/// A Motion has one input, unless the plan is cut short or has lost its shape.
fn check_motion_inputs(nodes: &[Node], inputs: &[usize]) -> Result<(), Error> {
    for (node, &count) in nodes.iter().zip(inputs) {
        if node.motion.is_some() && count != 1 {
            let reason = format!(
                "{} has {count} inputs instead of one; save the whole plan, with its indentation",
                excerpt(&node.name)
            );
            return Err(Error::at(node.line, reason));
        }
    }
    Ok(())
}

/// Slices are numbered without gaps, so a hidden one has a number that no other has. Cloudberry
/// gives it the one before its Motion's; Greenplum 6 numbers InitPlans in order, after all Motions.
fn reveal_hidden_slices(nodes: &mut [Node]) {
    let mut used = HashSet::from([0]);
    for node in nodes.iter() {
        if let Some(motion) = &node.motion {
            used.insert(motion.slice);
        }
        if let Some(Label::InitPlan { slice, .. }) = node.label
            && let InitSlice::Printed(number) = slice
        {
            used.insert(number);
        }
    }

    // An InitPlan that is printed twice is known by its Motion.
    let mut by_motion = HashMap::new();
    let mut lowest_free = 1;
    for node in nodes {
        if let Some(Label::InitPlan { slice, .. }) = &mut node.label
            && let InitSlice::Hidden = slice
            && let Some(motion) = &node.motion
        {
            while used.contains(&lowest_free) {
                lowest_free += 1;
            }
            let free = if used.contains(&(motion.slice - 1)) {
                lowest_free
            } else {
                motion.slice - 1
            };

            let number = *by_motion.entry(motion.slice).or_insert(free);
            used.insert(number);
            *slice = InitSlice::Printed(number);
        }
    }
}

/// Where slice 0 runs, if the plan says so. A size on a Motion is that of the slice below it.
fn printed_placement(root: &Node) -> Result<Option<Placement>, Error> {
    if root.motion.is_some() {
        return Ok(None);
    }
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
    fn add_slice(&mut self, number: u32, placement: Placement, round_top: u32) {
        let draft = Draft {
            placement,
            round_top,
            operators: Vec::new(),
        };
        self.drafts.insert(number, draft);
    }

    /// Moves on to the next node, and returns its place.
    fn enter(&mut self, index: usize, node: &Node) -> Result<Place, Error> {
        self.leave_subtrees(node.depth);
        let mut place = match self.ancestors.last() {
            Some(parent) => Place {
                depth: parent.place.depth + 1,
                ..parent.place
            },
            None => Place::default(),
        };

        let round_top = self.enter_initplan(index, node, &mut place);
        if let Some(motion) = &node.motion {
            place = self.enter_motion(node, motion, place)?;
        }

        self.ancestors.push(Ancestor { place, round_top });
        Ok(place)
    }

    /// A round is listed when its subtree ends, which puts the InitPlans inside it first.
    fn leave_subtrees(&mut self, depth: usize) {
        for ancestor in self.ancestors.drain(depth..).rev() {
            self.round_tops.extend(ancestor.round_top);
        }
    }

    /// Moves `place` into the InitPlan that `node` heads, and returns its slice if that begins a
    /// round.
    fn enter_initplan(&mut self, index: usize, node: &Node, place: &mut Place) -> Option<u32> {
        let Some(Label::InitPlan { number, slice }) = node.label else {
            return None;
        };
        self.initplans.insert(match (number, slice) {
            (Some(number), _) => InitPlanId::Number(number),
            (None, InitSlice::Printed(slice)) => InitPlanId::Slice(slice),
            (None, _) => InitPlanId::Node(index),
        });

        let slice = match slice {
            InitSlice::Printed(slice) if slice != place.slice => slice,
            _ => return None,
        };
        *place = Place {
            slice,
            depth: 0,
            repeated: self.drafts.contains_key(&slice),
        };
        if place.repeated {
            return None;
        }

        self.add_slice(slice, Placement::Coordinator, slice);
        Some(slice)
    }

    fn enter_motion(&mut self, node: &Node, motion: &Motion, above: Place) -> Result<Place, Error> {
        let slice = motion.slice;
        let repeated = self.drafts.contains_key(&slice);

        if repeated {
            let first = self.edges.get(&slice);
            if slice == above.slice || first.is_none_or(|first| first.kind != motion.kind) {
                let reason = format!(
                    "slice {slice} already belongs to another Motion or InitPlan; \
                     are two plans mixed?"
                );
                return Err(Error::at(node.line, reason));
            }
        } else {
            // A slice that is printed without segments reads the catalog or a function in the
            // coordinator.
            let placement = if motion.senders == 1 && node.segments.unwrap_or(0) == 0 {
                Placement::Coordinator
            } else {
                Placement::on_segments(motion.senders)
            };
            self.add_slice(slice, placement, self.drafts[&above.slice].round_top);

            let edge = Edge {
                sender: slice,
                receiver: above.slice,
                kind: motion.kind.clone(),
                senders: motion.senders,
                receivers: motion.receivers,
            };
            self.edges.insert(slice, edge);
        }

        Ok(Place {
            slice,
            depth: 0,
            repeated,
        })
    }

    fn add_operator(&mut self, node: &Node, place: Place, inputs: usize) {
        if place.repeated {
            return;
        }

        self.draft(place.slice).operators.push(Operator {
            name: node.name.clone(),
            depth: place.depth,
        });

        // Of a share's scans, the one with an input fills it.
        if let Some(share) = node.share {
            self.scans.insert((share, place.slice));
            if inputs > 0 {
                self.producers.entry(share).or_insert(place.slice);
            }
        }
    }

    fn draft(&mut self, slice: u32) -> &mut Draft {
        self.drafts
            .get_mut(&slice)
            .expect("a slice is added when it is entered")
    }

    /// Text does not say where slice 0 runs. What it receives does, or else the table that it
    /// modifies.
    fn infer_top_placement(&self, modified_table: Option<&str>) -> Placement {
        let widest = self
            .edges
            .values()
            .filter(|edge| edge.receiver == 0)
            .max_by_key(|edge| edge.receivers);
        let is_catalog =
            |table: &str| table.starts_with("pg_") || table.starts_with("information_schema.");

        match (widest, modified_table) {
            (Some(edge), _) if edge.receivers > 1 => Placement::Segments(edge.receivers),
            (Some(edge), _) if edge.kind.ends_with("gather") => Placement::Coordinator,
            (_, Some(table)) if is_catalog(table) => Placement::Coordinator,
            (Some(edge), None) if edge.kind.ends_with("redistribute") => Placement::Singleton,
            (Some(_), Some(_)) => Placement::Singleton,
            (None, Some(_)) => Placement::AllSegments,
            (_, None) => Placement::Coordinator,
        }
    }

    fn finish(mut self, top_placement: Placement) -> Statement {
        self.draft(0).placement = top_placement;

        // The main plan runs last.
        self.leave_subtrees(0);
        self.round_tops.push(0);
        let rounds: HashMap<u32, usize> = self.round_tops.iter().copied().zip(0..).collect();

        let slices = self.drafts.into_iter().map(|(number, draft)| Slice {
            number,
            placement: draft.placement,
            round: rounds[&draft.round_top],
            operators: draft.operators,
        });

        let mut shared_scans = Vec::new();
        for (share, consumer) in self.scans {
            // Scans of one share belong together even if the plan leaves out which fills it.
            let producer = *self.producers.entry(share).or_insert(consumer);
            if producer != consumer {
                shared_scans.push(SharedScan {
                    share,
                    producer,
                    consumer,
                });
            }
        }

        Statement {
            slices: slices.collect(),
            edges: self.edges.into_values().collect(),
            shared_scans,
            initplans: self.initplans.len(),
            rounds: self.round_tops.len(),
        }
    }
}
