//! Naming, listing and describing tables.

use lakerun_proto::v1::table_service_client::TableServiceClient;
use lakerun_proto::v1::{
    AlterTableRequest, AlterTableResponse, DescribeTableRequest, GetTableHistoryRequest, ListTablesRequest,
    ListTablesResponse, RegisterTablesRequest, RegisterTablesResponse, Table, TableHistory, TableRef,
};

use crate::client::{Client, call};
use crate::error::Error;

pub fn table_named(name: impl Into<String>) -> Option<TableRef> {
    Some(TableRef { name: name.into(), ..TableRef::default() })
}

/// `path` is a URI or an absolute path on the server.
pub fn table_at(path: impl Into<String>) -> Option<TableRef> {
    Some(TableRef { path: path.into(), ..TableRef::default() })
}

impl Client {
    pub async fn list_tables(&self, request: ListTablesRequest) -> Result<ListTablesResponse, Error> {
        call!(TableServiceClient, self.list_tables(request))
    }

    /// It is never repeated, since a second one could fail for what the first has done.
    pub async fn alter_table(&self, request: AlterTableRequest) -> Result<AlterTableResponse, Error> {
        let mut service = TableServiceClient::new(self.channel.clone());
        Ok(service.alter_table(request).await?.into_inner())
    }

    pub async fn register_tables(&self, request: RegisterTablesRequest) -> Result<RegisterTablesResponse, Error> {
        call!(TableServiceClient, self.register_tables(request))
    }

    pub async fn describe_table(&self, request: DescribeTableRequest) -> Result<Table, Error> {
        call!(TableServiceClient, self.describe_table(request))
    }

    pub async fn table_history(&self, request: GetTableHistoryRequest) -> Result<TableHistory, Error> {
        call!(TableServiceClient, self.get_table_history(request))
    }
}
