/* `pkg-config --libs xpshm` adds this object to a program. Its reference keeps the plugin under
 * --as-needed, and its constructor does what `xpshm run` would have done. */
extern void xpshm_configure(void);

__attribute__((constructor)) static void configure(void)
{
    xpshm_configure();
}
