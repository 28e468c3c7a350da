//! What a caller is told: the verdict, the limit headers and the gateway's own errors.

mod cors;
mod headers;
mod problem;
mod refusal;

pub(crate) use cors::exposed_headers;
pub use headers::Backend;
pub(crate) use headers::{BudgetHeaders, HeaderStyles};
pub use problem::Problem;
pub(crate) use refusal::Refusal;

use crate::plan::{Claim, Plan};
use crate::time::whole_seconds;

/// What becomes of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Every budget had room.
    Pass,
    /// A budget is spent.
    Refuse {
        /// The position of the claim with the longest wait.
        claim: usize,
        /// Seconds after which the same request passes, if there is no other traffic.
        retry_after: u64,
    },
    /// The cost is more than a budget ever holds, so no wait would help.
    NeverFits {
        /// The position of that claim.
        claim: usize,
    },
}

impl Plan {
    /// The verdict on a plan that has been charged.
    #[inline]
    pub fn verdict(&self) -> Verdict {
        if self.claims.iter().all(|claim| claim.fits || !claim.can_refuse()) {
            return Verdict::Pass;
        }
        if let Some((claim, _)) = self.spent().find(|(_, claim)| claim.cost > claim.capacity) {
            return Verdict::NeverFits { claim };
        }
        let longest = self.spent().min_by_key(|(_, claim)| std::cmp::Reverse(claim.reset));
        let (claim, wait) = longest.map_or((0, 0), |(position, claim)| (position, claim.reset));
        Verdict::Refuse { claim, retry_after: whole_seconds(wait).max(1) }
    }

    /// The claim that a record names: the one that refused, or else one that would have.
    pub fn blamed(&self) -> Option<&Claim> {
        match self.verdict() {
            Verdict::Refuse { claim, .. } | Verdict::NeverFits { claim } => self.claims.get(claim),
            Verdict::Pass => self.claims.iter().find(|claim| !claim.fits),
        }
    }

    /// The claims that a retry would meet, with an `attempts` budget that this very refusal used up.
    fn spent(&self) -> impl Iterator<Item = (usize, &Claim)> {
        self.claims.iter().enumerate().filter(|(_, claim)| claim.blocks())
    }
}
