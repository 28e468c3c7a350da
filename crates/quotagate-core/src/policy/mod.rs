//! A policy file, checked and ready to use.

mod budget;
mod identity;
mod load;
mod pointer;
mod route;
mod shaping;

pub use budget::{Budget, Cost, Count, Per, WhenSpent, Who};
use http::HeaderValue;
pub use identity::{FactNames, IdentitySources, JwtKey, JwtSource, VerifySource};
pub(crate) use load::Fault;
pub use load::{PolicyErrors, Rate, Source, json_schema, parse_duration, suggest};
pub use pointer::Pointer;
pub use route::Auth;
pub(crate) use route::Route;
use shaping::Shapes;
pub use shaping::{Caching, Idempotency, PageSize, SPENT, Shaping};

use crate::answer::{HeaderStyles, Refusal, exposed_headers};
use crate::matching::Matcher;
use crate::plan::Claim;

/// The budgets and routes of one API.
#[derive(Clone, Debug)]
pub struct Policy {
    /// In the file's order, and the default budget last.
    pub(crate) budgets: Vec<Budget>,
    pub(crate) routes: Vec<Route>,
    pub(crate) matcher: Matcher,
    pub(crate) styles: HeaderStyles,
    pub(crate) refusal: Refusal,
    pub(crate) ipv6_prefix: u8,
    /// In lower case; `*` is any.
    pub(crate) cors_origins: Vec<String>,
    /// The value of `Access-Control-Expose-Headers`.
    pub(crate) exposed: HeaderValue,
    key_caps: (u32, u32),
    identity: IdentitySources,
    shapes: Shapes,
}

impl Policy {
    /// The budgets in the file's order, and the default budget last.
    pub fn budgets(&self) -> &[Budget] {
        &self.budgets
    }

    /// The budget of a claim that this policy planned.
    #[inline]
    pub fn budget_of(&self, claim: &Claim) -> &Budget {
        &self.budgets[claim.budget as usize]
    }

    /// The most live keys on one item, and the most that the account page lets one user have.
    pub fn key_caps(&self) -> (u32, u32) {
        self.key_caps
    }

    /// Where the application's own sign-in comes from.
    #[inline]
    pub fn identity(&self) -> &IdentitySources {
        &self.identity
    }

    /// Keeps its budgets and routes, but knows callers and answers them as `other` does.
    #[must_use]
    pub fn in_the_manner_of(self, other: &Self) -> Self {
        Self {
            exposed: exposed_headers(other.styles, &self.budgets),
            styles: other.styles,
            refusal: other.refusal.clone(),
            ipv6_prefix: other.ipv6_prefix,
            cors_origins: other.cors_origins.clone(),
            identity: other.identity.clone(),
            ..self
        }
    }

    pub(crate) fn default_budget(&self) -> u32 {
        self.budgets.len() as u32 - 1
    }
}
