/*
 * plantext.c
 *		A plan as text, without what can differ between two plannings that agree.
 */
#include "gp_plancast.h"

/* ORCA keeps the positions of some casts in the statement. */
static char *
without_locations(char *rest)
{
	static const char label[] = ":location ";
	char	   *field;
	StringInfoData text;

	initStringInfo(&text);
	while ((field = strstr(rest, label)) != NULL)
	{
		appendBinaryStringInfo(&text, rest, field - rest);
		(void) strtol(field + strlen(label), &rest, 10);
	}

	appendStringInfoString(&text, rest);
	return text.data;
}

/* ORCA copies eight bytes for a constant of four, such as a date. */
static char *
without_padding(char *rest)
{
	static const char label[] = ":constvalue ";
	char	   *value;
	StringInfoData text;

	initStringInfo(&text);
	while ((value = strstr(rest, label)) != NULL)
	{
		/* It is "<>" for a null, and otherwise like "4 [ 1 0 0 0 -7 127 0 0 ]". */
		long		length = strtol(value + strlen(label), &value, 10);
		bool		has_bytes = strncmp(value, " [", 2) == 0 && strchr(value, ']') != NULL;

		if (has_bytes)
			value += 2;
		while (has_bytes && length-- > 0)
			(void) strtol(value, &value, 10);

		appendBinaryStringInfo(&text, rest, value - rest);
		rest = has_bytes ? strchr(value, ']') : value;
	}

	appendStringInfoString(&text, rest);
	return text.data;
}

/*
 * ORCA describes a nested loop's parameter by reading an expression as a Var,
 * whatever it is. The executor uses only the column's number, which comes first.
 */
static char *
without_parameter_types(char *rest)
{
	char	   *field;
	StringInfoData text;

	initStringInfo(&text);
	while ((field = strstr(rest, ":paramval {VAR ")) != NULL &&
		   (field = strstr(field, ":vartype ")) != NULL)
	{
		appendBinaryStringInfo(&text, rest, field - rest);
		rest = field + strcspn(field, "}");
	}

	appendStringInfoString(&text, rest);
	return text.data;
}

char *
comparable_text(const PlannedStmt *plan)
{
	return without_parameter_types(without_padding(without_locations(nodeToString(plan))));
}
