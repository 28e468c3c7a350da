//! Which budgets and routes a request meets.
//!
//! What restricts applies if any reading of the request matches. What relaxes applies only if the
//! request matches as it was sent.

mod classify;
mod conditions;
mod facts;
mod form;
mod matched;
mod named;
pub mod outline;
mod partial;
mod pattern;
mod readings;
mod trie;

pub(crate) use conditions::{Conditions, QuerySpan};
pub use facts::Facts;
pub use form::FormMethods;
pub(crate) use matched::Hit;
pub use matched::Matched;
pub(crate) use pattern::Pattern;
pub use readings::same_field_name;
use trie::Trie;

/// The requests that a budget or route is for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scope {
    /// `None` is every request.
    pub(crate) patterns: Option<Vec<Pattern>>,
    pub(crate) except: Vec<Pattern>,
    pub(crate) conditions: Conditions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Exempt,
    Budget(u32),
    Route(u32),
}

#[derive(Clone, Debug)]
struct Entry {
    pattern: Pattern,
    owner: Owner,
    relaxes: bool,
    item: Option<usize>,
    has_secret: bool,
}

/// Every pattern of a policy.
#[derive(Clone, Debug, Default)]
pub(crate) struct Matcher {
    trie: Trie,
    entries: Vec<Entry>,
    /// The budgets and routes with no `match`.
    everywhere: Vec<Owner>,
    /// The whole answer for a request that matches no pattern, if that depends on no condition.
    unmatched: Option<Vec<Hit>>,
}

impl Matcher {
    /// `budgets` leaves out the default budget, which no request meets by matching.
    pub(crate) fn new<'a>(
        exempt: &[Pattern],
        budgets: impl Iterator<Item = &'a Scope>,
        routes: impl Iterator<Item = &'a Scope>,
    ) -> Self {
        let mut matcher = Self::default();
        let mut conditional = false;
        matcher.add(exempt, Owner::Exempt, true);
        for (scope, owner) in budgets.zip((0..).map(Owner::Budget)).chain(routes.zip((0..).map(Owner::Route)))
        {
            match &scope.patterns {
                Some(patterns) => matcher.add(patterns, owner, false),
                None => {
                    matcher.everywhere.push(owner);
                    conditional |= !scope.conditions.is_empty() || matches!(owner, Owner::Route(_));
                }
            }
            matcher.add(&scope.except, owner, true);
        }
        if !conditional {
            let hit = |owner: &Owner| match owner {
                Owner::Budget(budget) => Some(Hit::everywhere(*budget)),
                _ => None,
            };
            matcher.unmatched = Some(matcher.everywhere.iter().filter_map(hit).collect());
        }
        matcher
    }

    fn add(&mut self, patterns: &[Pattern], owner: Owner, relaxes: bool) {
        for pattern in patterns.iter().cloned() {
            self.trie.insert(&pattern, self.entries.len() as u32);
            let has_secret =
                pattern.position("secret").is_some() || pattern.rest.as_deref() == Some("secret");
            self.entries.push(Entry { item: pattern.position("item"), pattern, owner, relaxes, has_secret });
        }
    }

    /// A route that `is_wanted`, and that matches all that `pattern` does.
    pub(crate) fn route_including(
        &self,
        pattern: &Pattern,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let wanted = |owner| match owner {
            Owner::Route(route) => Some(route as usize).filter(|&route| is_wanted(route)),
            _ => None,
        };
        let typical = pattern.segments.iter().map(|segment| match segment {
            pattern::Segment::Literal(literal) => literal.as_str().into(),
            pattern::Segment::Name(_) => "".into(),
        });
        let mut found = self.everywhere.iter().find_map(|&owner| wanted(owner));
        self.trie.search(&typical.collect::<Vec<_>>(), &mut |id| {
            let entry = &self.entries[id as usize];
            found = found.or_else(|| {
                wanted(entry.owner).filter(|_| !entry.relaxes && entry.pattern.includes(pattern))
            });
        });
        found
    }

    /// The pattern that a hit matched.
    pub(crate) fn endpoint(&self, hit: &Hit) -> &str {
        hit.entry.map_or("", |entry| &self.entries[entry as usize].pattern.text)
    }
}
