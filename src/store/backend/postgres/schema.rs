//! Makes sure that the database has our table and function, and that the table is ours.

use sqlx::FromRow;

use super::{
    connections::{Loan, has_code, only},
    sql,
};

// PostgreSQL's error codes.
const NO_RIGHT: &str = "42501";
const NO_SCHEMA: &str = "3F000";

/// Makes what is missing. Returns the problem, if there is one that an operator must mend.
pub(super) async fn prepare(loan: &mut Loan<'_>) -> sqlx::Result<Option<String>> {
    let mut found = find(loan).await?;
    if !found.has_table || !found.has_function && found.problem().is_none() {
        let create = if found.has_table { sql::create_function() } else { sql::create_schema() };
        match loan.query(create).await {
            Err(error) if has_code(&error, NO_RIGHT) || has_code(&error, NO_SCHEMA) => {
                let (what, part) = match found.has_table {
                    true => ("function tower_quota_write", "the CREATE FUNCTION of "),
                    false => ("table tower_quota", ""),
                };
                return Ok(Some(format!(
                    "cannot make the {what}: {error}; run {part}PostgresStore::SCHEMA as a role that may"
                )));
            }
            made => made?,
        };
        found = find(loan).await?;
    }
    Ok(found.problem())
}

struct Found {
    has_table: bool,
    comment: Option<String>,
    has_our_columns: bool,
    has_function: bool,
}

async fn find(loan: &mut Loan<'_>) -> sqlx::Result<Found> {
    let row = only(loan.query(sql::find_schema()).await?)?;
    let (has_table, comment, has_our_columns, has_function) = FromRow::from_row(&row)?;
    Ok(Found { has_table, comment, has_our_columns, has_function })
}

impl Found {
    /// A dump may leave the comment out, and then the columns show whose table it is.
    fn problem(&self) -> Option<String> {
        match self.comment.as_deref().filter(|it| it.starts_with("tower-quota format")) {
            Some(sql::FORMAT) => None,
            Some(format) => Some(format!(
                "the table tower_quota has {format:?}, and this version reads {:?}",
                sql::FORMAT
            )),
            None if self.has_our_columns => None,
            None => {
                Some("the table tower_quota is not ours; rename it, or use another schema".into())
            }
        }
    }
}
