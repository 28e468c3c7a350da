//! Which budgets and routes a request meets.
//!
//! What restricts applies if any reading of the request matches. What relaxes applies only if the
//! request matches as it was sent.

mod conditions;
mod facts;
mod named;
pub mod outline;
mod pattern;
mod readings;
mod trie;

use std::borrow::Cow;
use std::net::IpAddr;
use std::time::Duration;

pub(crate) use conditions::{Conditions, QuerySpan};
pub use facts::Facts;
pub(crate) use pattern::Pattern;
pub use readings::same_field_name;
use readings::{Readings, Segments};
use smallvec::SmallVec;
use trie::Trie;

use crate::policy::{Auth, Per, Policy, Route};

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
    /// The whole answer, if the policy has no pattern or condition to look at.
    constant: Option<SmallVec<[Hit; 4]>>,
}

/// A budget that a request meets.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hit {
    pub(crate) budget: u32,
    entry: Option<u32>,
    item: Option<u16>,
    /// The reading that matched; `None` is all of them.
    reading: Option<u16>,
}

impl Hit {
    pub(crate) fn everywhere(budget: u32) -> Self {
        Self { budget, entry: None, item: None, reading: None }
    }

    pub(crate) fn holds_for(&self, reading: u16) -> bool {
        self.reading.is_none_or(|own| own == reading)
    }
}

/// What a policy says about a request, before anyone knows who sent it.
#[derive(Debug, Default)]
pub struct Matched<'a> {
    /// Whether it is not counted.
    pub exempt: bool,
    /// Whether it is a CORS preflight.
    pub preflight: bool,
    /// The routes that apply, in the policy's order.
    pub(crate) routes: SmallVec<[(&'a Route, bool); 2]>,
    /// The `{item}` under each reading: nearly always one at most.
    pub items: SmallVec<[Cow<'a, str>; 1]>,
    /// The path with its `{secret}` segments blanked, if it has any.
    pub blanked_path: Option<String>,
    pub(crate) hits: SmallVec<[Hit; 4]>,
    pub(crate) readings: u16,
    /// Whether it has a dot segment, an encoded slash or an override.
    pub(crate) disguised: bool,
    pub(crate) address: Option<IpAddr>,
}

impl<'a> Matched<'a> {
    /// How long the upstream may take to start its answer.
    pub fn timeout(&self) -> Duration {
        self.routes.iter().find_map(|(route, _)| route.timeout).unwrap_or(Route::DEFAULT_TIMEOUT)
    }

    /// The scopes that the caller needs.
    pub fn scopes(&self) -> impl Iterator<Item = &'a str> {
        self.routes.iter().flat_map(|(route, _)| &route.scopes).map(String::as_str)
    }

    /// The sign-in that the request needs. The first route that matches as sent decides, but one before
    /// it that matches another reading can still ask for more.
    pub fn auth(&self) -> Auth {
        let mut strictest = self.scopes().next().map(|_| Auth::Required);
        for (route, as_sent) in &self.routes {
            if let Some(auth) = route.auth.filter(|&auth| *as_sent || auth >= Auth::Required) {
                strictest = strictest.max(Some(auth));
                if *as_sent {
                    break;
                }
            }
        }
        strictest.unwrap_or(Auth::Optional)
    }

    /// The item whose counter a hit is on: `42.json` is item `42` in another format.
    pub(crate) fn counted_item(&self, hit: &Hit) -> &str {
        let item = hit.item.and_then(|at| self.items.get(usize::from(at))).map_or("", |item| item);
        item.strip_suffix(".json").or_else(|| item.strip_suffix(".xml")).unwrap_or(item)
    }

    fn note_item(&mut self, item: Cow<'a, str>) -> u16 {
        self.items.iter().position(|known| *known == item).unwrap_or_else(|| {
            self.items.push(item);
            self.items.len() - 1
        }) as u16
    }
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
                None => matcher.everywhere.push(owner),
            }
            matcher.add(&scope.except, owner, true);
            conditional |= !scope.conditions.is_empty() || matches!(owner, Owner::Route(_));
        }
        if matcher.entries.is_empty() && !conditional {
            let hit = |owner: &Owner| match owner {
                Owner::Budget(budget) => Some(Hit::everywhere(*budget)),
                _ => None,
            };
            matcher.constant = Some(matcher.everywhere.iter().filter_map(hit).collect());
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

    /// The pattern that a hit matched.
    pub(crate) fn endpoint(&self, hit: &Hit) -> &str {
        hit.entry.map_or("", |entry| &self.entries[entry as usize].pattern.text)
    }
}

/// An owner that one reading matched.
struct Found {
    owner: Owner,
    hit: Hit,
    as_sent: bool,
}

impl Policy {
    /// Finds the budgets and routes that a request meets.
    #[inline]
    pub fn classify<'a>(&'a self, facts: &Facts<'a>) -> Matched<'a> {
        let mut matched = Matched {
            preflight: facts.is_preflight(),
            address: facts.address,
            readings: 1,
            ..Matched::default()
        };
        match &self.matcher.constant {
            Some(hits) => matched.hits.extend_from_slice(hits),
            None => self.search(facts, &mut matched),
        }
        matched
    }

    /// As if one request met every budget, at each of its endpoints.
    pub(crate) fn meet_every_budget<'a>(
        &self,
        address: Option<IpAddr>,
        item: Option<&'a str>,
    ) -> Matched<'a> {
        let everywhere = (0..=self.default_budget()).map(Hit::everywhere);
        let by_endpoint = |hit: &Hit| self.budgets[hit.budget as usize].per.intersects(Per::ENDPOINT);
        let endpoints = self.matcher.entries.iter().zip(0..).filter_map(|(entry, id)| match entry.owner {
            Owner::Budget(budget) if !entry.relaxes => {
                Some(Hit { entry: Some(id), ..Hit::everywhere(budget) })
            }
            _ => None,
        });
        let hits = everywhere.filter(|hit| !by_endpoint(hit)).chain(endpoints.filter(by_endpoint));
        let mut hits: SmallVec<[Hit; 4]> = hits.map(|hit| Hit { item: Some(0), ..hit }).collect();
        hits.sort_by_key(|hit| hit.budget);
        Matched { hits, address, items: item.into_iter().map(Cow::from).collect(), ..Matched::default() }
    }

    fn search<'a>(&'a self, facts: &Facts<'a>, matched: &mut Matched<'a>) {
        let readings = Readings::of(facts);
        let everywhere = |&owner| Found { owner, hit: Hit::everywhere(0), as_sent: true };
        let mut found: SmallVec<[Found; 8]> = self.matcher.everywhere.iter().map(everywhere).collect();
        let mut relaxed = SmallVec::<[Owner; 4]>::new();
        (matched.readings, matched.disguised) = (0, readings.disguised);

        for path in &readings.paths {
            let mut ids = SmallVec::<[u32; 8]>::new();
            self.matcher.trie.search(path, &mut |id| ids.push(id));
            ids.sort_unstable();
            let entries = || ids.iter().map(|&id| (id, &self.matcher.entries[id as usize]));
            if entries().any(|(_, entry)| entry.has_secret) {
                let blanked = blank(path, entries().map(|(_, entry)| &entry.pattern));
                matched.blanked_path =
                    matched.blanked_path.take().into_iter().chain([blanked]).reduce(agreed);
            }
            for method in readings.methods.each() {
                let mut previous = None;
                for (id, entry) in entries().filter(|(_, entry)| entry.pattern.methods.intersects(method)) {
                    let item =
                        entry.item.and_then(|at| path.get(at)).map(|item| matched.note_item(item.clone()));
                    let as_sent = (entry.relaxes || matches!(entry.owner, Owner::Route(_)))
                        && !readings.disguised
                        && entry.pattern.matches_as_sent(facts.path);
                    if entry.relaxes {
                        relaxed.extend(as_sent.then_some(entry.owner));
                    } else if previous.replace(entry.owner) != Some(entry.owner) || as_sent {
                        let hit = Hit { budget: 0, entry: Some(id), item, reading: Some(matched.readings) };
                        found.push(Found { owner: entry.owner, hit, as_sent });
                    }
                }
                matched.readings += 1;
            }
        }

        matched.exempt = relaxed.contains(&Owner::Exempt);
        found.sort_by_key(|found| found.owner);
        for group in
            found.chunk_by(|a, b| a.owner == b.owner).filter(|group| !relaxed.contains(&group[0].owner))
        {
            match group[0].owner {
                Owner::Budget(budget) if self.budgets[budget as usize].scope.conditions.hold(facts) => {
                    matched.hits.extend(group.iter().map(|found| Hit { budget, ..found.hit }));
                }
                Owner::Route(route) => {
                    let route = &self.routes[route as usize];
                    let conditions = &route.scope.conditions;
                    if conditions.hold(facts) {
                        let as_sent =
                            group.iter().any(|found| found.as_sent) && conditions.allow_host(facts.host);
                        matched.routes.push((route, as_sent));
                    }
                }
                _ => {}
            }
        }
    }
}

/// A path with `***` for each segment that any of the patterns calls a secret.
fn blank<'a>(path: &Segments, patterns: impl Iterator<Item = &'a Pattern>) -> String {
    let mut segments: Vec<&str> = path.iter().map(|segment| &**segment).collect();
    for pattern in patterns {
        let rest = (pattern.segments.len()..path.len()).filter(|_| pattern.rest.as_deref() == Some("secret"));
        for at in pattern.positions("secret").chain(rest) {
            segments[at] = "***";
        }
    }
    format!("/{}", segments.join("/"))
}

/// What one reading takes for a part of the secret another may show, so a path ends where two disagree.
fn agreed(one: String, other: String) -> String {
    if one == other {
        return one;
    }
    let shared = one.split('/').zip(other.split('/')).take_while(|(one, other)| one == other);
    shared.flat_map(|(segment, _)| [segment, "/"]).chain(["***"]).collect()
}
