/*
 * plankey.c
 *		Whether a query's plan may be shared, and under which key.
 *
 * The key is a digest of all that ORCA is given, apart from the catalogs: the
 * rewritten query without its positions in the text, the bound values, the
 * database, the role and the settings. What is not plainly a function of those
 * is not shared, and neither is a node that is not listed here.
 */
#include "gp_plancast.h"

#include "access/transam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "utils/guc.h"
#include "utils/guc_tables.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

/* A longer search path is not shared. */
#define MAX_SCHEMAS 64

typedef struct QueryScan
{
	ParamListInfo params;
	List	   *values;			/* a Const or NULL for each Param met */
	List	   *relations;
} QueryScan;

/* Settings that differ between sessions which could share, and that no planning reads. */
static const char *const unread_settings[] = {
	"application_name",
	"gp_command_count",
	"gp_session_id",
	"idle_in_transaction_session_timeout",
	"lock_timeout",
	"statement_timeout",
};

static void
append(StringInfo material, const void *bytes, int size)
{
	appendBinaryStringInfo(material, (const char *) &size, sizeof(size));
	appendBinaryStringInfo(material, bytes, size);
}

/* A double holds any count or OID exactly. */
static void
append_number(StringInfo material, double number)
{
	append(material, &number, sizeof(number));
}

/* A row type can be altered while no table of the query is, and a record's is the session's own. */
bool
is_row_type(Oid type)
{
	Oid			inner;

	if (type < FirstNormalObjectId)
		return type == RECORDOID || type == RECORDARRAYOID;

	if ((inner = getBaseType(type)) != type || OidIsValid(inner = get_element_type(type)) ||
		OidIsValid(inner = get_range_subtype(type)))
		return is_row_type(inner);
	return get_typtype(type) == TYPTYPE_COMPOSITE;
}

/* The value that folding will put in a parameter's place, or NULL. */
static Const *
bound_value(const Param *param, ParamListInfo params)
{
	ParamExternData room;
	const ParamExternData *bound;
	Datum		value;
	int16		length;
	bool		is_by_value;

	if (param->paramkind != PARAM_EXTERN || params == NULL ||
		param->paramid < 1 || param->paramid > params->numParams)
		return NULL;

	bound = server_fetch_param(params, param->paramid, &room);
	if (bound->ptype != param->paramtype || (bound->pflags & PARAM_FLAG_CONST) == 0)
		return NULL;

	/* A function's variable may only point to its value. */
	get_typlenbyval(param->paramtype, &length, &is_by_value);
	value = bound->isnull || length != -1 ? bound->value : PointerGetDatum(PG_DETOAST_DATUM(bound->value));
	return makeConst(param->paramtype, -1, InvalidOid, length, value, bound->isnull, is_by_value);
}

/* Notes the query's own relations, and says whether it is a plain SELECT. */
static bool
scan_query(const Query *query, QueryScan *scan)
{
	ListCell   *cell;

	foreach(cell, query->rtable)
	{
		const RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_RELATION)
			scan->relations = list_append_unique_oid(scan->relations, entry->relid);
		else if (entry->rtekind != RTE_SUBQUERY && entry->rtekind != RTE_JOIN &&
				 entry->rtekind != RTE_FUNCTION && entry->rtekind != RTE_VALUES &&
				 entry->rtekind != RTE_CTE)
			return false;
	}

	return query->commandType == CMD_SELECT && query->utilityStmt == NULL &&
		query->parentStmtType == PARENTSTMTTYPE_NONE && query->intoPolicy == NULL && query->rowMarks == NIL;
}

/* Returns false unless it is an expression that is known, whose position it then clears. */
static bool
clear_expression_location(Node *node)
{
#define CLEAR(type) case T_##type: ((type *) node)->location = -1; return true

	switch (nodeTag(node))
	{
			CLEAR(Aggref);
			CLEAR(ArrayCoerceExpr);
			CLEAR(ArrayExpr);
			CLEAR(BoolExpr);
			CLEAR(CaseExpr);
			CLEAR(CoalesceExpr);
			CLEAR(CoerceViaIO);
			CLEAR(CollateExpr);
			CLEAR(Const);
			CLEAR(DistinctExpr);
			CLEAR(FuncExpr);
			CLEAR(MinMaxExpr);
			CLEAR(NamedArgExpr);
			CLEAR(NullIfExpr);
			CLEAR(OpExpr);
			CLEAR(Param);
			CLEAR(RelabelType);
			CLEAR(ScalarArrayOpExpr);
			CLEAR(SubLink);
			CLEAR(Var);
			CLEAR(WindowFunc);
		default:
			return false;
	}
}

/* Clears the positions, and stops the walk at anything that cannot be shared. */
static bool
query_walker(Node *node, QueryScan *scan)
{
	if (node == NULL)
		return false;
	check_stack_depth();

	switch (nodeTag(node))
	{
		case T_Query:
			return !scan_query((Query *) node, scan) || !server_prepare_for_key(node) ||
				query_tree_walker((Query *) node, query_walker, scan, 0);

		case T_CommonTableExpr:
			((CommonTableExpr *) node)->location = -1;
			break;

		case T_CaseTestExpr:
		case T_FromExpr:
		case T_JoinExpr:
		case T_List:
		case T_RangeTblFunction:
		case T_RangeTblRef:
		case T_RowCompareExpr:
		case T_SetOperationStmt:
		case T_SortGroupClause:
		case T_TargetEntry:
		case T_WindowClause:
			break;

		default:
			if (clear_expression_location(node) ? is_row_type(exprType(node)) : !server_prepare_for_key(node))
				return true;
			break;
	}

	if (IsA(node, Param))
		scan->values = lappend(scan->values, bound_value((Param *) node, scan->params));

	/* The walk passes over the WHENs themselves. */
	if (IsA(node, CaseExpr))
	{
		ListCell   *cell;

		foreach(cell, ((CaseExpr *) node)->args)
			((CaseWhen *) lfirst(cell))->location = -1;
	}

	return expression_tree_walker(node, query_walker, scan);
}

/*
 * Returns false for a relation whose plans are not shared. VACUUM and ANALYZE
 * write its size in place, where a session may see it before any commit.
 */
static bool
append_relation(StringInfo material, Oid id)
{
	Relation	relation = RelationIdGetRelation(id);
	bool		is_shareable;

	if (relation == NULL)
		return false;

	is_shareable = relation->rd_rel->relpersistence != RELPERSISTENCE_TEMP &&
		(id >= FirstNormalObjectId || relation->rd_rel->relkind == RELKIND_VIEW);
	append_number(material, relation->rd_rel->relpages);
	append_number(material, relation->rd_rel->relallvisible);
	append_number(material, relation->rd_rel->reltuples);
	RelationClose(relation);
	return is_shareable;
}

/* A setting's value, or nothing if it has the one that it was compiled with. */
static plancast_bytes
changed_value(const struct config_generic *setting)
{
#define UNLESS_DEFAULT(type) \
	(plancast_bytes) {((const struct type *) setting)->variable, \
		*((const struct type *) setting)->variable == ((const struct type *) setting)->boot_val ? \
		0 : sizeof(((const struct type *) setting)->boot_val)}

	const struct config_string *string = (const struct config_string *) setting;
	const char *text;

	switch (setting->vartype)
	{
		case PGC_BOOL:
			return UNLESS_DEFAULT(config_bool);
		case PGC_INT:
			return UNLESS_DEFAULT(config_int);
		case PGC_REAL:
			return UNLESS_DEFAULT(config_real);
		case PGC_ENUM:
			return UNLESS_DEFAULT(config_enum);
		default:
			text = *string->variable ? *string->variable : "";
			return (plancast_bytes) {text, strcmp(text, string->boot_val ? string->boot_val : "") ? strlen(text) + 1 : 0};
	}
}

static bool
is_unread(const char *name)
{
	for (size_t i = 0; i < lengthof(unread_settings); i++)
	{
		if (strcmp(name, unread_settings[i]) == 0)
			return true;
	}
	return strncmp(name, "plancast.", strlen("plancast.")) == 0;
}

/*
 * Sessions that have loaded different libraries have different settings, so
 * defaults are left out. Placeholders count, since folding a function can load
 * the library that reads one.
 */
static void
append_settings(StringInfo material)
{
	struct config_generic **settings = get_guc_variables();
	int			count = GetNumConfigOptions();

	for (int i = 0; i < count; i++)
	{
		const struct config_generic *setting = settings[i];
		plancast_bytes value;

		/* The epoch stands for these. */
		if (setting->context == PGC_INTERNAL || setting->context == PGC_POSTMASTER)
			continue;

		value = changed_value(setting);
		if (value.size == 0 || is_unread(setting->name))
			continue;
		append(material, setting->name, strlen(setting->name));
		append(material, value.data, value.size);
	}

	/* disable_xform() sets these. */
	append(material, optimizer_xforms, sizeof(optimizer_xforms));
}

static Origin
digest_query(const Query *query, int cursor_options, QueryScan *scan, plancast_digest *key)
{
	Node	   *copy = (Node *) copyObject(query);
	Oid			schemas[MAX_SCHEMAS];
	int			schema_count = fetch_search_path_array(schemas, MAX_SCHEMAS);
	StringInfoData material;
	plancast_bytes serialized;
	plancast_digest digest;
	int			size;
	ListCell   *cell;

	if (query_walker(copy, scan) || scan->relations == NIL)
		return PRIVATE_STATEMENT;
	if (schema_count > MAX_SCHEMAS)
		return PRIVATE_SETTING;

	initStringInfo(&material);
	append(&material, changes_epoch(), EPOCH_SIZE);
	append_number(&material, MyDatabaseId);
	append_number(&material, GetUserId());
	append_number(&material, cursor_options);
	append_number(&material, getgpsegmentCount());

	/* The bodies of built-in SQL functions are parsed as they are inlined. */
	append(&material, schemas, schema_count * sizeof(Oid));

	serialized.data = nodeToBinaryStringFast(list_make2(copy, scan->values), &size);
	serialized.size = size;
	if (plancast_digest_of(serialized, &digest) != PLANCAST_OK)
		return PRIVATE_NO_STORE;
	append(&material, &digest, sizeof(digest));

	foreach(cell, scan->relations)
	{
		if (!append_relation(&material, lfirst_oid(cell)))
			return PRIVATE_TABLE;
	}
	append_settings(&material);

	serialized = (plancast_bytes) {material.data, material.len};
	return plancast_digest_of(serialized, key) == PLANCAST_OK ? PUBLISHED_NEW : PRIVATE_NO_STORE;
}

/* Gives the key and the relations that the query names, and PUBLISHED_NEW, or else why not. */
Origin
make_plan_key(const Query *query, int cursor_options, ParamListInfo params,
			  plancast_digest *key, List **relations)
{
	QueryScan	scan = {.params = params};
	MemoryContext key_context;
	MemoryContext caller_context;
	Origin		origin;

	if (query->commandType != CMD_SELECT)
		return PRIVATE_STATEMENT;

	/* It may have changed the catalogs, which nobody else can see. */
	if (TransactionIdIsValid(GetTopTransactionIdIfAny()))
		return PRIVATE_TRANSACTION;

	/* With these, ORCA asks the segments, reads a file or writes one. A standby sees no commits. */
	if (gp_enable_relsize_collection || optimizer_minidump == OPTIMIZER_MINIDUMP_ALWAYS ||
		(optimizer_search_strategy_path != NULL && optimizer_search_strategy_path[0] != '\0' &&
		 strcmp(optimizer_search_strategy_path, "default") != 0) || RecoveryInProgress())
		return PRIVATE_SETTING;

	key_context = create_context(CurrentMemoryContext, "gp_plancast key");
	caller_context = MemoryContextSwitchTo(key_context);
	origin = digest_query(query, cursor_options, &scan, key);
	MemoryContextSwitchTo(caller_context);

	*relations = list_copy(scan.relations);
	MemoryContextDelete(key_context);
	return origin;
}
