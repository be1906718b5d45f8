//! What the text and the JSON say alike.

use std::collections::HashMap;

use plancast::{EntryState, Role, Stat};

pub fn state_name(state: EntryState) -> &'static str {
    match state {
        EntryState::Reserved => "reserved",
        EntryState::Live => "live",
        EntryState::Closed => "closed",
        _ => "other",
    }
}

pub fn role_name(role: Role) -> &'static str {
    match role {
        Role::Reader => "reader",
        Role::Writer => "writer",
        Role::Worker { .. } => "worker",
        _ => "other",
    }
}

/// The keys that each slot holds.
pub struct Holdings(HashMap<usize, Vec<String>>);

impl Holdings {
    pub fn new(stat: &Stat) -> Self {
        let mut held = HashMap::<_, Vec<_>>::new();
        for entry in &stat.entries {
            for &slot in &entry.holders {
                held.entry(slot).or_default().push(entry.key.to_string());
            }
        }
        Self(held)
    }

    pub fn of(&self, slot: usize) -> &[String] {
        self.0.get(&slot).map_or(&[], Vec::as_slice)
    }
}
