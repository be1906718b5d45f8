//! How much a launch message asks of its executor.

/// The forms of a launch message. Each asks less of the executor than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Form {
    /// Few options, and the plan in the store if the writer works.
    Lean,
    /// The same with all options.
    AllOptions,
    /// All options and the compressed plan.
    Inline,
    /// Ballista's own message.
    Stock,
}

impl Form {
    /// The next form, and what the log calls it.
    pub fn fallback(self) -> Option<(Self, &'static str)> {
        match self {
            Self::Lean => Some((Self::AllOptions, "all session options")),
            Self::AllOptions => Some((Self::Inline, "inline plans")),
            Self::Inline => Some((Self::Stock, "plain plans")),
            Self::Stock => None,
        }
    }
}
