//! Namespaces and their properties.

use lakerun_base::{Properties, Reason, fail};
use lakerun_lake::{Namespace, with_changes};
use lakerun_ledger::check_properties;
use lakerun_runs::{Caller, Grant};

use crate::service::{Catalogs, Outcome, Refusal, no_such};

/// The keys of a change to a namespace's properties, by what became of them.
pub struct PropertyOutcome {
    pub updated: Vec<String>,
    pub removed: Vec<String>,
    pub missing: Vec<String>,
}

fn as_changes(properties: &Properties) -> Vec<(String, Option<String>)> {
    properties.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect()
}

impl Catalogs {
    /// The caller needs `grant` on any table that the namespace could hold.
    fn check_grant(&self, caller: &Caller, namespace: &Namespace, grant: Grant) -> Outcome<()> {
        if namespace.levels.is_empty() {
            fail!(InvalidRequest, "a namespace has at least one level");
        }
        Ok(caller.check(&[grant], &self.lake().any_table_in(namespace)?, self.lake(), &format!("{namespace}.*"))?)
    }

    /// A namespace in which the caller has no grant is missing, for all that it learns.
    pub(crate) async fn check_visible(&self, caller: &Caller, namespace: &Namespace) -> Outcome<()> {
        self.check_exists(namespace).await?;
        if namespace.levels.is_empty() || self.runs.tables().sees(caller, namespace).await? {
            Ok(())
        } else {
            Err(no_such(namespace))
        }
    }

    /// Those directly in `parent`, sorted.
    pub async fn list_namespaces(&self, caller: &Caller, parent: &Namespace) -> Outcome<Vec<Namespace>> {
        self.check_visible(caller, parent).await?;
        let mut visible = Vec::new();
        for namespace in self.lake().namespaces_in(parent).await? {
            if self.runs.tables().sees(caller, &namespace).await? {
                visible.push(namespace);
            }
        }
        Ok(visible)
    }

    pub async fn load_namespace(&self, caller: &Caller, namespace: &Namespace) -> Outcome<Properties> {
        self.check_visible(caller, namespace).await?;
        Ok(self.lake().namespace_properties(namespace).await?)
    }

    pub async fn create_namespace(
        &self,
        caller: &Caller,
        namespace: &Namespace,
        properties: &Properties,
    ) -> Outcome<()> {
        self.check_grant(caller, namespace, Grant::Commit)?;
        check_properties("the properties", properties)?;
        if self.lake().namespace_exists(namespace).await? {
            fail!(TableExists, "the namespace {namespace} exists");
        }
        self.lake().create_namespace(namespace).await?;
        if !properties.is_empty() {
            self.lake().change_namespace(namespace, &as_changes(properties)).await?;
        }
        Ok(())
    }

    pub async fn change_namespace(
        &self,
        caller: &Caller,
        namespace: &Namespace,
        updates: &Properties,
        removals: Vec<String>,
    ) -> Outcome<PropertyOutcome> {
        self.check_grant(caller, namespace, Grant::Admin)?;
        self.check_exists(namespace).await?;
        let before = self.lake().namespace_properties(namespace).await?;
        let mut changes = as_changes(updates);
        changes.extend(removals.iter().map(|key| (key.clone(), None)));
        check_properties("the properties", &with_changes(before.clone(), &changes))?;
        self.lake().change_namespace(namespace, &changes).await?;
        let (removed, missing) = removals.into_iter().partition(|key| before.contains_key(key));
        Ok(PropertyOutcome { updated: updates.keys().cloned().collect(), removed, missing })
    }

    pub async fn drop_namespace(&self, caller: &Caller, namespace: &Namespace) -> Outcome<()> {
        self.check_grant(caller, namespace, Grant::Admin)?;
        self.check_exists(namespace).await?;
        self.lake().drop_namespace(namespace).await.map_err(|error| match error.reason {
            Reason::WrongState => Refusal::NamespaceNotEmpty(error.message),
            _ => error.into(),
        })
    }
}
