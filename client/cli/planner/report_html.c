/* The page has no scripts and loads nothing. Whatever the plan holds goes through `escaped`. */
#include "base/text.h"
#include "base/utf8.h"
#include "client/cli/planner/headline.h"
#include "client/cli/planner/report.h"
#include "client/cli/planner/report_pipeline.h"

#include <math.h>
#include <string.h>

enum { CHART_WIDTH = 1000, CHART_HEIGHT = 220, CHART_TOP = 20 };

static const char STYLE[] =
    ":root{color-scheme:light dark;--line:#8884;--dim:#777;--accent:#3572b0}"
    "body{font:15px/1.45 system-ui,sans-serif;max-width:1100px;margin:2rem auto;padding:0 1rem}"
    "h1{margin:0;font-size:1.6rem}h2{font-size:1.1rem;margin:1.6rem 0 .5rem}"
    "p{margin:.2rem 0}small,th,.dim{color:var(--dim)}"
    ".cards,.pair{display:flex;flex-wrap:wrap;gap:0 2rem}.pair>div{flex:1 1 24rem}"
    ".cards div{margin-top:1rem}.cards b{display:block;font-size:1.5rem}"
    "table{border-collapse:collapse;width:100%}th{text-align:left;font-weight:400}"
    "td,th{padding:.2rem .8rem .2rem 0;border-bottom:1px solid var(--line);vertical-align:top}"
    "code{font-size:.9em;overflow-wrap:anywhere}.pair td{white-space:nowrap}"
    ".bar{height:.8rem;margin-top:.3rem;background:var(--accent)}.misfit{background:#bbb}"
    "i{display:inline-block;width:.8em;height:.8em;margin:0 .3em 0 1em}i:first-child{margin-left:0}"
    "svg{width:100%}svg text{font-size:13px;fill:currentColor}"
    "summary{cursor:pointer;padding:.2rem 0}";

static const char *const PART_COLOURS[SP_MEMORY_PARTS] = {"#3572b0", "#7fb2df", "#8d6bb8",
                                                          "#eda04b", "#6bb58a"};

typedef struct page {
    sp_arena *arena;
    const sp_plan_message *plan;
    sp_text html;
} page;

static const char *escaped(const page *p, const char *text)
{
    sp_text safe = {p->arena};
    for (text = sp_printable(p->arena, text); *text; text++)
        if (strchr("<>&\"'", *text))
            sp_text_printf(&safe, "&#%d;", *text);
        else
            sp_text_append(&safe, text, 1);
    return sp_text_string(&safe);
}

static void write_card(page *p, const char *figure, const char *label)
{
    sp_text_printf(&p->html, "<div><b>%s</b>%s</div>", escaped(p, figure), escaped(p, label));
}

static void write_cards(page *p)
{
    const sp_plan_message *plan = p->plan;
    const Shardplan__V1__Summary *summary = plan->summary;
    const Shardplan__V1__Baseline *best = sp_best_baseline(plan);
    sp_arena *arena = p->arena;
    sp_text_puts(&p->html, "<div class=cards>");
    if (summary && summary->length)
        write_card(p, sp_count_text(arena, summary->tokens_per_second), "tokens a second");
    if (summary && summary->useful_flops > 0)
        write_card(p, sp_format(arena, "%.1f%%", 100 * summary->mfu), "MFU");
    if (best)
        write_card(p, sp_format(arena, "%.1f%%", 100 * sp_gain_over(plan, best)),
                   sp_format(arena, "gain over %s", best->name));
    write_card(p, sp_seconds_text(arena, plan->step_seconds), "predicted step");
    write_card(
        p, sp_bytes_text(arena, plan->peak_bytes),
        sp_format(arena, "peak memory, of %s", sp_bytes_text(arena, plan->options->memory_bytes)));
    write_card(p, sp_seconds_text(arena, plan->exposed_traffic_seconds), "exposed traffic");
    if (plan->pipeline)
        write_card(p, sp_seconds_text(arena, plan->pipeline->bubble_seconds), "bubble");
    write_card(p, sp_format(arena, "%.2f%%", 100 * sp_plan_gap(plan)), "search gap");
    sp_text_puts(&p->html, "</div>\n");
}

static void write_head(page *p, const char *title)
{
    const sp_plan_message *plan = p->plan;
    const char *batch = sp_batch_text(p->arena, plan);
    sp_text_printf(&p->html,
                   "<!DOCTYPE html>\n<html lang=en><meta charset=utf-8>"
                   "<meta name=viewport content='width=device-width,initial-scale=1'>"
                   "<title>%s: sharding plan</title><style>%s</style>\n"
                   "<h1>%s</h1><p><b>%s</b></p><p class=dim>%s%s%zu nodes on %s</p>\n",
                   escaped(p, title), STYLE, escaped(p, title), escaped(p, sp_scheme_of(plan)),
                   batch, *batch ? "; " : "", plan->names->n_nodes,
                   escaped(p, sp_plan_setting_text(p->arena, plan)));
    write_cards(p);
}

static void write_legend(page *p)
{
    const sp_legend legend = sp_plan_legend(p->arena, p->plan);
    sp_text_puts(&p->html, "<h2>Legend</h2><table>\n");
    for (int i = 0; i < legend.count; i++)
        sp_text_printf(&p->html, "<tr><td><code>%s</code><td>%s\n",
                       escaped(p, legend.items[i].term), escaped(p, legend.items[i].meaning));
    sp_text_puts(&p->html, "</table>\n");
}

static double height_of(double bytes, double scale)
{
    return CHART_HEIGHT - (CHART_HEIGHT - CHART_TOP) * bytes / scale;
}

/* The sum of the parts up to `last_part`. Smaller sums are drawn over it. */
static void write_area(page *p, int last_part, double scale)
{
    const size_t count = p->plan->n_memory_timeline;
    sp_text_printf(&p->html, "<path fill='%s' d='M0 %d", PART_COLOURS[last_part], CHART_HEIGHT);
    for (size_t i = 0; i < count; i++) {
        double bytes = 0;
        for (int part = 0; part <= last_part; part++)
            bytes += (double)sp_memory_part(p->plan->memory_timeline[i], part);
        sp_text_printf(&p->html, "V%.1fH%.1f", height_of(bytes, scale),
                       (double)(i + 1) * CHART_WIDTH / (double)count);
    }
    sp_text_printf(&p->html, "V%dZ'/>\n", CHART_HEIGHT);
}

static void write_memory(page *p)
{
    const sp_plan_message *plan = p->plan;
    const double limit = (double)plan->options->memory_bytes;
    /* A limit far above the peak would flatten the picture. */
    const double scale = fmax(1, fmin(limit, 3 * (double)plan->peak_bytes));
    sp_text_printf(&p->html,
                   "<h2>Memory over the step</h2><svg viewBox='0 0 %d %d' role=img "
                   "aria-label='Memory over the step'>\n",
                   CHART_WIDTH, CHART_HEIGHT + 20);
    for (int part = SP_MEMORY_PARTS - 1; part >= 0; part--)
        write_area(p, part, scale);
    sp_text_printf(&p->html,
                   "<path d='M0 %dH%d' stroke='#c0392b' stroke-dasharray='6 4'/>"
                   "<text y=%d>limit %s%s</text><text y=%d>forward</text>"
                   "<text x=%d y=%d text-anchor=end>%s</text></svg><p>",
                   CHART_TOP, scale < limit ? 0 : CHART_WIDTH, CHART_TOP - 6,
                   sp_bytes_text(p->arena, plan->options->memory_bytes),
                   scale < limit ? ", above this chart" : "", CHART_HEIGHT + 16, CHART_WIDTH,
                   CHART_HEIGHT + 16, plan->options->inference ? "" : "backward");
    for (int part = 0; part < SP_MEMORY_PARTS; part++)
        sp_text_printf(&p->html, "<i style='background:%s'></i>%s %s ", PART_COLOURS[part],
                       sp_memory_part_names[part],
                       sp_bytes_text(p->arena, sp_memory_part(plan->memory_at_peak, part)));
    sp_text_puts(&p->html, "<small>at the peak</small></p>\n");
}

static void write_bar_row(page *p, const char *label, const char *amount, double seconds,
                          double longest, bool fits)
{
    sp_text_printf(&p->html,
                   "<tr><td>%s<td>%s%s<td>%s<td style='width:35%%;min-width:6em'>"
                   "<div class='bar%s' style='width:%.1f%%'></div>\n",
                   escaped(p, label), amount, fits ? "" : " <small>too much</small>",
                   sp_seconds_text(p->arena, seconds), fits ? "" : " misfit",
                   longest > 0 ? 100 * seconds / longest : 0);
}

static void write_baselines(page *p)
{
    const sp_plan_message *plan = p->plan;
    double longest = plan->step_seconds;
    for (size_t b = 0; b < plan->n_baselines; b++)
        longest = fmax(longest, plan->baselines[b]->step_seconds);
    sp_text_puts(&p->html,
                 "<div><h2>Baselines</h2><table><tr><th>plan<th>peak memory<th>step<th><th>\n");
    write_bar_row(p, "this one", sp_bytes_text(p->arena, plan->peak_bytes), plan->step_seconds,
                  longest, true);
    sp_text_puts(&p->html, "<td>\n");
    for (size_t b = 0; b < plan->n_baselines; b++) {
        const Shardplan__V1__Baseline *baseline = plan->baselines[b];
        write_bar_row(p, baseline->name, sp_bytes_text(p->arena, baseline->peak_bytes),
                      baseline->step_seconds, longest, baseline->fits);
        sp_text_printf(&p->html, "<td><small>%s</small>\n", sp_baseline_text(p->arena, baseline));
    }
    sp_text_printf(&p->html, "</table><p>%s %s</p></div>\n",
                   escaped(p, sp_gain_text(p->arena, plan)),
                   escaped(p, sp_optimizer_state_warning(p->arena, plan)));
}

static void write_traffic(page *p)
{
    const sp_plan_message *plan = p->plan;
    double longest = 0;
    for (size_t a = 0; a < plan->n_traffic; a++)
        longest = fmax(longest, plan->traffic[a]->seconds);
    sp_text_puts(&p->html, "<div><h2>Traffic in a step</h2><table>"
                           "<tr><th>mesh axis<th>into a device<th>link time<th>\n");
    for (size_t a = 0; a < plan->n_traffic; a++)
        write_bar_row(p,
                      sp_format(p->arena, "%s, %lld devices", sp_axis_label(p->arena, plan, a),
                                (long long)plan->mesh[a]),
                      sp_bytes_text(p->arena, plan->traffic[a]->bytes), plan->traffic[a]->seconds,
                      longest, true);
    sp_text_puts(&p->html, "</table></div>\n");
}

/* `shares` are by row, and may be NULL. */
static void write_table(page *p, sp_report_table table, const double *shares)
{
    if (!table.cells.count)
        return;
    sp_text_printf(&p->html, "<h2>%s</h2><table><tr><th>", escaped(p, table.title));
    for (const char *c = table.columns; *c; c++)
        if (*c != '>')
            sp_text_append(&p->html, *c == '|' ? "<th>" : c, *c == '|' ? strlen("<th>") : 1);
    for (int i = 0; i < table.cells.count; i++) {
        sp_text_printf(&p->html, "%s<td>%s", i % table.column_count ? "" : "\n<tr>",
                       escaped(p, table.cells.items[i]));
        if (shares && (i + 1) % table.column_count == 0)
            sp_text_printf(&p->html,
                           "<td style='width:30%%'><div class=misfit><div class=bar "
                           "style='width:%.1f%%'></div></div>",
                           100 * shares[i / table.column_count]);
    }
    sp_text_puts(&p->html, "</table>\n");
}

/* Each bar is the step, and its coloured part the stage's work. */
static void write_stages(page *p)
{
    const Shardplan__V1__Pipeline *pipeline = p->plan->pipeline;
    double *shares = SP_NEW(p->arena, double, pipeline->n_stages);
    for (size_t stage = 0; stage < pipeline->n_stages && p->plan->step_seconds > 0; stage++)
        shares[stage] = pipeline->stages[stage]->seconds / p->plan->step_seconds;
    write_table(p, sp_stage_table(p->arena, p->plan), shares);
}

static void write_parameters(page *p)
{
    const sp_parameter_groups groups = sp_group_parameters(p->arena, p->plan);
    sp_text_puts(&p->html, "<h2>Parameters</h2><table>"
                           "<tr><th>name<th>count<th>shape<th>stored<th>used as\n");
    for (int g = 0; g < groups.count; g++) {
        const sp_parameter_group *group = &groups.items[g];
        sp_text_printf(&p->html, "<tr><td><code>%s</code><td>%d<td>%s<td>%s<td>%s\n",
                       escaped(p, group->pattern), group->count, group->shape,
                       escaped(p, group->stored), escaped(p, group->used));
    }
    sp_text_puts(&p->html, "</table>\n");
}

static void write_node(page *p, size_t n)
{
    const sp_plan_message *plan = p->plan;
    sp_text_printf(&p->html, "<tr><td><code>%s</code><td><code>%s</code><td>%s<td>",
                   escaped(p, sp_module_of(plan, n)), escaped(p, plan->names->nodes[n]),
                   escaped(p, sp_strategy_of(plan, n)->name));
    for (size_t i = 0; i < plan->nodes[n]->n_operands; i++) {
        const int redistribution = plan->nodes[n]->operands[i]->redistribution;
        if (redistribution >= 0)
            sp_text_printf(&p->html, "<p><small>operand %zu: %s</small>", i,
                           escaped(p, sp_redistribution_text(p->arena, plan, redistribution)));
    }
    sp_text_puts(&p->html, "\n");
}

/* A block, or the nodes between two blocks. */
typedef struct section {
    size_t first, end;
    bool recomputed;
} section;

static section section_at(const sp_plan_message *plan, size_t first)
{
    section found = {first, first};
    while (found.end < plan->n_nodes && plan->nodes[found.end]->block == plan->nodes[first]->block)
        found.end++;
    for (size_t i = 0; i < plan->n_recomputed_blocks && first < plan->n_nodes; i++)
        found.recomputed |= (int64_t)plan->recomputed_blocks[i] == plan->nodes[first]->block;
    return found;
}

static int conversion_of(const sp_plan_message *plan, const Shardplan__V1__Operand *operand)
{
    const int index = operand->redistribution;
    return index < 0 ? -1 : (int)plan->redistributions[index]->conversion;
}

static bool are_alike(const sp_plan_message *plan, section a, section b)
{
    bool alike = a.end - a.first == b.end - b.first && a.recomputed == b.recomputed;
    for (size_t i = 0; alike && i < a.end - a.first; i++) {
        const Shardplan__V1__PlanNode *x = plan->nodes[a.first + i], *y = plan->nodes[b.first + i];
        alike = x->strategy == y->strategy;
        for (size_t o = 0; alike && o < x->n_operands; o++)
            alike = conversion_of(plan, x->operands[o]) == conversion_of(plan, y->operands[o]);
    }
    return alike;
}

/* The innermost module that holds all of the section. */
static const char *section_name(const page *p, section s)
{
    char *name = sp_strdup(p->arena, sp_module_of(p->plan, s.first));
    for (size_t n = s.first + 1; n < s.end; n++) {
        const char *module = sp_module_of(p->plan, n);
        for (size_t length; (length = strlen(name)) &&
                            (strncmp(module, name, length) != 0 || !strchr(".", module[length]));)
            *(strrchr(name, '.') ? strrchr(name, '.') : name) = '\0';
    }
    return escaped(p, *name ? name : "top level");
}

static void write_modules(page *p)
{
    const sp_plan_message *plan = p->plan;
    sp_text_puts(&p->html, "<h2>The model, by module</h2>\n");
    for (size_t next = 0; next < plan->n_nodes;) {
        const section shown = section_at(plan, next);
        section last = shown;
        while (are_alike(plan, shown, section_at(plan, last.end)))
            last = section_at(plan, last.end);
        next = last.end;
        sp_text_printf(&p->html, "<details><summary><code>%s</code>", section_name(p, shown));
        if (last.first != shown.first)
            sp_text_printf(&p->html, " to <code>%s</code>, all alike", section_name(p, last));
        sp_text_printf(&p->html,
                       " <small>%zu nodes%s</small></summary><table><tr><th>module<th>node"
                       "<th>output = operands<th>redistributions\n",
                       shown.end - shown.first, shown.recomputed ? ", recomputed" : "");
        for (size_t n = shown.first; n < shown.end; n++)
            write_node(p, n);
        sp_text_puts(&p->html, "</table></details>\n");
    }
}

const char *sp_plan_html(sp_arena *arena, const sp_plan_message *plan, const char *title)
{
    page p = {arena, plan, {arena}};
    write_head(&p, title);
    if (plan->pipeline)
        write_stages(&p);
    else
        write_memory(&p);
    write_table(&p, sp_candidate_table(arena, plan), NULL);
    sp_text_puts(&p.html, "<div class=pair>");
    if (!plan->pipeline)
        write_baselines(&p);
    write_traffic(&p);
    sp_text_puts(&p.html, "</div>\n");
    write_parameters(&p);
    write_legend(&p);
    write_modules(&p);
    sp_text_puts(&p.html, "</html>\n");
    return sp_text_string(&p.html);
}
