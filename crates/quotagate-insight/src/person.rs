//! A caller who is described rather than signed in.

use quotagate_core::Caller;

#[derive(Clone, Copy, Default)]
pub(crate) struct Person<'a> {
    pub(crate) user: &'a str,
    pub(crate) key: Option<&'a str>,
    pub(crate) roles: &'a [String],
}

impl Caller for Person<'_> {
    fn user(&self) -> &str {
        self.user
    }

    fn key(&self) -> Option<&str> {
        self.key
    }

    fn has_role(&self, role: &str) -> bool {
        self.roles.iter().any(|own| own == role)
    }
}
