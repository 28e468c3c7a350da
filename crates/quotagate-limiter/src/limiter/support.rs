//! Refusing a policy that asks for something which its limiter, or the gate around it, does not have.

use std::fmt;

use quotagate_core::Policy;

use super::Limiter;

pub(super) type Check = Box<dyn Fn(&Policy) -> Result<(), String> + Send + Sync>;

/// Why a policy cannot be put in force.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnsupportedPolicy(String);

impl fmt::Display for UnsupportedPolicy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for UnsupportedPolicy {}

impl Limiter {
    /// Says why `policy` would not do here what it says, if it would not.
    pub fn check_policy(&self, policy: &Policy) -> Result<(), UnsupportedPolicy> {
        if let Some(budget) = policy.budgets().iter().find(|budget| budget.durable)
            && !self.has_database()
        {
            return Err(UnsupportedPolicy(format!(
                "the budget `{}` is `durable`, which needs a database: see `Limiter::with_stores`",
                budget.name
            )));
        }
        self.0.further_check.get().map_or(Ok(()), |check| check(policy)).map_err(UnsupportedPolicy)
    }

    /// Adds to [`Self::check_policy`] what the gate around this limiter needs. The first call holds.
    #[doc(hidden)]
    pub fn also_check(&self, check: impl Fn(&Policy) -> Result<(), String> + Send + Sync + 'static) {
        self.0.further_check.get_or_init(|| Box::new(check));
    }

    #[cfg(feature = "stores")]
    fn has_database(&self) -> bool {
        self.store_health().iter().any(|health| health.store == quotagate_core::Backend::Database.name())
    }

    #[cfg(not(feature = "stores"))]
    fn has_database(&self) -> bool {
        false
    }
}
